"""Wraps functions of torch's in ways that neither torch.compile nor pybind11 notices."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])


def never_compiled(function: _Function) -> _Function:
    """Like `torch.compiler.disable`, which takes seconds to import and time on every call."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


def wrap_method(owner: type, name: str, wrap: Callable[[Any], Callable[..., Any]]) -> None:
    """Replace a method of a C++ class, if this version has it, with `wrap(method)`."""
    if original := getattr(owner, name, None):
        wrapper = wrap(original)
        # pybind11 tells a call of the base method from an override by the name of the running code.
        wrapper.__code__ = wrapper.__code__.replace(co_name=name)
        wrapper.__name__, wrapper.__doc__ = name, original.__doc__
        setattr(owner, name, never_compiled(wrapper))


def when_imported(name: str, patch: Callable[[ModuleType], None]) -> None:
    """Patch a module now if it is loaded, and otherwise when the program imports it."""
    if name in sys.modules:
        patch(sys.modules[name])
    else:
        sys.meta_path.insert(0, _AfterImport(name, patch))


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, patch: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._patch = patch
        self._finding = False

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname != self._name or self._finding:
            return None
        self._finding = True
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self._finding = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == fullname:
                    self._patch(module)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec
