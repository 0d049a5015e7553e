"""Runs a script or a module as `__main__`, the way `python` does."""

import builtins
import os
import pkgutil
import runpy
import sys
import types
from importlib.machinery import SourceFileLoader
from typing import NamedTuple


class Program(NamedTuple):
    target: str
    arguments: tuple[str, ...] = ()
    is_module: bool = False

    def run(self) -> None:
        """The first entry of `sys.path` must be the launcher's own, which this replaces."""
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        main.__dict__["__builtins__"] = builtins
        sys.argv = [self.target, *self.arguments]
        path = os.path.abspath(self.target)
        if self.is_module:
            _lead_path_with(os.getcwd())
            runpy._run_module_as_main(self.target)  # type: ignore[attr-defined]
        elif pkgutil.get_importer(path) is not None:
            _lead_path_with(path)
            runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
        else:
            _lead_path_with(os.path.dirname(os.path.realpath(path)))
            loader = SourceFileLoader("__main__", path)
            main.__dict__.update(__file__=path, __cached__=None, __loader__=loader)
            exec(loader.source_to_code(loader.get_data(path), path), main.__dict__)


def _lead_path_with(folder: str) -> None:
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        sys.path[0] = folder
