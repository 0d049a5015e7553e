"""Imports a test module in a rank that has not collected it."""

import importlib.util
import sys
from types import ModuleType


def import_test_module(name: str, path: str) -> None:
    """By its path if need be, since pytest can import files that are not on `sys.path`."""
    if name in sys.modules:
        return
    try:
        found = importlib.util.find_spec(name)
    except ImportError:
        found = None
    if found is not None and found.origin == path:
        importlib.import_module(name)
    elif (spec := importlib.util.spec_from_file_location(name, path)) and spec.loader:
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
        while name := name.rpartition(".")[0]:
            sys.modules.setdefault(name, ModuleType(name))
