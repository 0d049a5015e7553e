"""Acts around the import of certain modules, without importing them."""

import contextlib
import importlib.util
import sys
from collections.abc import Callable, Collection
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportWatch:
    def __init__(
        self, names: Collection[str], before: Callable[[], object], after: Callable[[ModuleType], object]
    ) -> None:
        self._names = names
        self._before = before
        self._after = after

    def start(self) -> None:
        sys.meta_path.insert(0, self)
        for name in self._names:
            if name in sys.modules:
                self._before()
                self._after(sys.modules[name])

    def stop(self) -> None:
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._names:
            return None
        finders = (finder for finder in sys.meta_path if not isinstance(finder, ImportWatch))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            if module.__name__ != name:  # A loader may serve many modules.
                return execute(module)
            self._before()
            execute(module)
            self._after(module)
            return None

        spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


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
