"""Which instruments watch a job. One module for each, with any of these functions:

- `preload(device)`: one-time work, done in the template before any rank is forked;
- `instrument(job)`: the `Instrument` for one rank, or None;
- `watcher(job)`: the `Watcher` for the supervisor, or None.

The supervisor imports these modules too. See `Job` for `job.device`, `job.sanitize` and `job.reuse`.
"""

import functools
import importlib
import pkgutil
from types import ModuleType


@functools.cache
def parts() -> dict[str, ModuleType]:
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    return {name: importlib.import_module(f"{__name__}.{name}") for name in names}
