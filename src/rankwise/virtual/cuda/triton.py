"""Triton's kernels need a GPU's driver, though the package comes along with many libraries."""

import functools
import importlib.util
import os
from importlib.machinery import ModuleSpec
from types import ModuleType

from rankwise.support.importing import when_imported

_NO_KERNELS = (
    "a Triton kernel is not supported on the virtual device; use the library's plain torch code, "
    "or set TRITON_INTERPRET=1 for Triton's own interpreter"
)


def keep_from_launching() -> None:
    """A library that looks for Triton takes its plain torch code. One that just imports it still can."""
    if os.environ.get("TRITON_INTERPRET") == "1":
        return
    find_spec = importlib.util.find_spec

    @functools.wraps(find_spec)
    def find_all_but_triton(name: str, package: str | None = None) -> ModuleSpec | None:
        return None if name == "triton" else find_spec(name, package)

    importlib.util.find_spec = find_all_but_triton
    when_imported("triton.runtime.driver", _refuse_drivers)


def _refuse_drivers(drivers: ModuleType) -> None:
    def refuse() -> None:
        raise NotImplementedError(_NO_KERNELS)

    vars(drivers)["_create_driver"] = refuse
