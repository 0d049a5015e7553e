"""Replaces parts of torch. A patch whose target is missing is an error, unless it is declared optional."""

import inspect
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import torch

from rankwise.support.importing import when_imported

_Function = TypeVar("_Function", bound=Callable[..., Any])

Wrap = Callable[[Any], Any]
"""Is given what torch has, and returns what takes its place."""


class TorchChangedError(RuntimeError):
    """This build of torch lacks something private that Rankwise relies on."""

    def __init__(self, missing: str) -> None:
        super().__init__(f"torch {torch.__version__} has no {missing}, which Rankwise relies on")


def required(owner: object, name: str) -> Any:
    """An attribute of a module or class of torch's."""
    try:
        return getattr(owner, name)
    except AttributeError:
        raise TorchChangedError(f"{_full_name(owner)}.{name}") from None


def replace(owner: object, name: str, wrap: Wrap, *, optional: bool = False) -> None:
    """Replace an attribute with `wrap(attribute)`. `optional` is for what some supported versions lack."""
    if optional and not hasattr(owner, name):
        return
    setattr(owner, name, wrap(required(owner, name)))


def set_defaults(config: ModuleType, defaults: dict[str, Any]) -> None:
    """For a module of settings, such as Inductor's. One that is merely assigned holds for one thread."""
    require_settings(config, defaults)
    for name, value in defaults.items():
        config._config[name].default = value


def require_settings(config: ModuleType, names: Iterable[str]) -> None:
    for name in names:
        if name not in required(config, "_config"):
            raise TorchChangedError(f"{config.__name__}.{name}")


def overrides(base: type) -> Callable[[_Function], _Function]:
    """For a method of a subclass, which would silently never be called if torch's class lost it."""

    def checked(method: _Function) -> _Function:
        required(base, method.__name__)
        return method

    return checked


def wrap_method(owner: type, name: str, wrap: Wrap, *, optional: bool = False) -> None:
    """`replace` for a method of a C++ class, in a way that neither torch.compile nor pybind11 notices."""

    def disguised(original: Any) -> Any:
        wrapper = wrap(original)
        # pybind11 tells a call of the base method from an override by the name of the running code.
        wrapper.__code__ = wrapper.__code__.replace(co_name=name)
        wrapper.__name__, wrapper.__doc__ = name, original.__doc__
        return never_compiled(wrapper)

    replace(owner, name, disguised, optional=optional)


def never_compiled(function: _Function) -> _Function:
    """Like `torch.compiler.disable`, which takes seconds to import and time on every call."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


def patch_on_import(
    name: str,
    patch: Callable[[ModuleType], None],
    on_failure: Callable[[TorchChangedError], None] | None = None,
) -> None:
    """For a module of torch's that is slow to import. Without `on_failure`, a failure breaks the import."""

    def try_patch(module: ModuleType) -> None:
        try:
            patch(module)
        except TorchChangedError as error:
            if on_failure is None:
                raise
            on_failure(error)

    require_module(name)  # If it had moved, the wait for it would never end.
    when_imported(name, try_patch)


def require_defined_in(module: ModuleType, functions: Iterable[Callable[..., object]]) -> None:
    """For code that knows a frame of torch's by its file. The program's own stand-ins are let pass."""
    folder = os.path.dirname(str(module.__file__))
    for function in functions:
        code = getattr(inspect.unwrap(function), "__code__", None)
        if code is not None and code.co_filename != module.__file__ and code.co_filename.startswith(folder):
            raise TorchChangedError(f"{code.co_name} in {module.__name__}")


def require_module(name: str) -> None:
    """Looks at the files, because asking the import system would import the packages above it."""
    path = Path(torch.__file__).parent.joinpath(*name.split(".")[1:])
    if not path.is_dir() and not path.with_suffix(".py").exists():
        raise TorchChangedError(f"module {name}")


def _full_name(owner: object) -> str:
    if isinstance(owner, ModuleType):
        return owner.__name__
    if not isinstance(owner, type):
        owner = type(owner)
    return f"{owner.__module__}.{owner.__qualname__}"
