"""Runs a script or a module as `__main__`, the way `python` does."""

import builtins
import importlib.util
import os
import pkgutil
import runpy
import shutil
import subprocess
import sys
import types
from importlib.machinery import PathFinder, SourceFileLoader
from typing import NamedTuple

from rankwise.support.errors import UsageError


class Program(NamedTuple):
    target: str
    arguments: tuple[str, ...] = ()
    is_module: bool = False
    is_executable: bool = False
    """Any program, which runs as a child of the rank."""

    def check_exists(self) -> None:
        """As far as can be told without importing any of it."""
        if self.is_executable:
            if shutil.which(self.target) is None:
                raise UsageError(f"there is no program {self.target} that can be run")
        elif self.is_module:
            top = self.target.partition(".")[0]
            if not top or not (PathFinder.find_spec(top, [os.getcwd()]) or _is_importable(top)):
                raise UsageError(f"there is no module {self.target}")
        elif not os.path.exists(self.target):
            raise UsageError(f"there is no script {self.target}")
        elif os.path.isdir(self.target) and not PathFinder.find_spec("__main__", [self.target]):
            raise UsageError(f"{self.target} is a folder with no __main__.py")

    def run(self) -> None:
        """The first entry of `sys.path` must be the launcher's own, which this replaces."""
        if self.is_executable:
            sys.exit(subprocess.call([self.target, *self.arguments]))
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


def _is_importable(name: str) -> bool:
    return name in sys.modules or importlib.util.find_spec(name) is not None


def _lead_path_with(folder: str) -> None:
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        sys.path[0] = folder
