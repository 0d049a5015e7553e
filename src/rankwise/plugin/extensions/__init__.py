"""Each module here is a pytest plugin of its own, and like the main one imports no torch on loading.

Their `pytest_runtest_*` hooks run inside each rank for a `ranks` test, except the `log*` ones, which run
in the parent on the merged reports. `rankwise.plugin.state` has what they share.
"""

import pkgutil


def module_names() -> list[str]:
    return sorted(f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__))
