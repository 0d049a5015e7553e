"""Acts on a module when the program imports it, without importing it.

This runs while an interpreter starts, so it imports next to nothing itself.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # Importing `typing` would cost every child process several milliseconds.
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


def when_imported(
    name: str, after: Callable[[ModuleType], object], *, before: Callable[[], object] | None = None
) -> ImportWatch:
    """Call `after` with the module: now if it is loaded, and otherwise as soon as its code has run.

    `before` is called just ahead of the module's code. What either one raises, the import raises.
    """
    watch = ImportWatch(name, before, after)
    module = sys.modules.get(name)
    if module is None:
        sys.meta_path.insert(0, watch)
    else:
        watch.call_before()
        after(module)
    return watch


class ImportWatch:
    """A finder that lets the other finders find one module, and then stands in for its loader."""

    def __init__(
        self, name: str, before: Callable[[], object] | None, after: Callable[[ModuleType], object]
    ) -> None:
        self._name = name
        self._before = before
        self._after = after
        self._is_finding = False

    def stop(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def call_before(self) -> None:
        if self._before is not None:
            self._before()

    def call_after(self, module: ModuleType) -> None:
        self._after(module)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec = _find_spec(name, path, target)
        finally:
            self._is_finding = False
        if spec is not None and spec.loader is not None:
            loader: Any = _WatchedLoader(spec.loader, self)
            spec.loader = loader
        return spec


def _find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None) -> ModuleSpec | None:
    for finder in list(sys.meta_path):
        # Before Python 3.12 a finder may have only the older `find_module`.
        if hasattr(finder, "find_spec"):
            spec = finder.find_spec(name, path, target)
            if spec is not None:
                return spec
    return None


class _WatchedLoader:
    """The real loader is left as it is, because it may serve many modules."""

    def __init__(self, loader: Any, watch: ImportWatch) -> None:
        self._loader = loader
        self._watch = watch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader
        self._watch.call_before()
        self._loader.exec_module(module)
        self._watch.call_after(module)
