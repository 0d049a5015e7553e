"""Runs one launch of a kernel: each program of its grid in turn, on the device's own memory."""

import contextlib
import functools
import inspect
import itertools
import threading
from collections.abc import Callable, Iterator
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from rankwise._torch.compiler.triton_kernels import await_peers
from rankwise._torch.dry.kernels import is_worth_running
from rankwise.virtual import state
from rankwise.virtual.triton import libdevice, narrow_floats
from rankwise.virtual.triton.pointers import Pointers

Function = Callable[..., Any]

# The interpreter changes `triton.language` itself while it runs.
_one_at_a_time = threading.RLock()
_functions: dict[Function, Function] | None = None
"""Those that the running kernel has called, each with the form that the interpreter runs."""


def is_running() -> bool:
    return _functions is not None


def run(kernel: Any, grid: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    for hook in kernel.pre_run_hooks:
        hook(*arguments, **options)
    # The others, such as `num_warps`, are for the compiler.
    bound = kernel.signature.bind(
        *arguments, **{name: options[name] for name in options if name in kernel.arg_names}
    )
    bound.apply_defaults()
    sizes = [*map(int, grid(bound.arguments) if callable(grid) else grid), 1, 1][:3]
    if not is_worth_running([value for value in bound.arguments.values() if isinstance(value, torch.Tensor)]):
        return
    await_peers(state.kind)
    pointers = Pointers(kernel.fn.__name__)
    with _one_at_a_time, _interpreting(pointers):
        values = {}
        for parameter in kernel.params:
            value = bound.arguments[parameter.name]
            values[parameter.name] = (
                value if parameter.is_constexpr else _converted(value, parameter, pointers)
            )
        interpreter.interpreter_builder.set_grid_dim(*sizes)
        for place in itertools.product(*map(range, sizes)):
            interpreter.interpreter_builder.set_grid_idx(*place)
            call(kernel.fn, (), values)
    pointers.tell_checkers()


def call(function: Function, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if _functions is None:
        raise RuntimeError("Cannot call @triton.jit'd outside of the scope of a kernel")
    if function not in _functions:
        _functions[function] = _with_current_names(function)
    return _functions[function](*arguments, **options)


@contextlib.contextmanager
def _interpreting(pointers: Pointers) -> Iterator[None]:
    global _functions
    scope = interpreter._patch_lang(SimpleNamespace(__globals__={"language": tl, "core": tl.core}))
    try:
        for name, member in list(vars(tl.tensor).items()):
            if isinstance(member, triton.JITFunction | interpreter.InterpretedFunction):
                scope.set_attr(tl.tensor, name, _as_method(member))
        narrow_floats.add(scope)
        libdevice.add(scope)
        pointers.watch(scope)  # Last, so that the others are given plain addresses.
        _functions = {}
        with np.errstate(all="ignore"):  # Lanes that are masked off hold anything.
            yield
    finally:
        _functions = None
        scope.restore()


def _as_method(kernel: Any) -> Function:
    return lambda *arguments, **options: kernel(*arguments, **options)


def _converted(value: Any, parameter: Any, pointers: Pointers) -> Any:
    if isinstance(value, tuple):
        members = [_converted(member, parameter, pointers) for member in value]
        return type(value)(*members) if hasattr(value, "_fields") else tuple(members)
    if isinstance(value, int | float):
        semantic = interpreter.interpreter_semantic
        if parameter.annotation_type:
            return semantic.scalar_constant(value, tl.str_to_ty(parameter.annotation_type, None))
        return semantic.to_tensor(value)
    converted = interpreter._implicit_cvt(value)
    if hasattr(value, "data_ptr"):
        pointers.mark(converted.handle, value, parameter.name)
    elif isinstance(value, interpreter.TensorDescriptor):
        pointers.mark(converted.handle.base, value.base, parameter.name)
    return converted


@functools.cache
def _rewritten(function: Function) -> Function:
    """The interpreter adds its own names to the function's module, so it is given a copy of that."""
    copy = FunctionType(function.__code__, dict(function.__globals__), closure=function.__closure__)
    rewritten: Function = interpreter.FunctionRewriter(functools.update_wrapper(copy, function)).rewrite_ast()
    return rewritten


def _with_current_names(function: Function) -> Function:
    """Gives it its closure too, and the interpreter's form of what it imported from Triton by name."""
    rewritten = _rewritten(function)
    closure = inspect.getclosurevars(function).nonlocals if function.__closure__ else {}
    names = {**vars(interpreter), **function.__globals__, **closure}
    for name in names.keys() & rewritten.__code__.co_names:
        if tl.core.is_builtin(names[name]):
            names[name] = functools.partial(names[name], _semantic=interpreter.interpreter_semantic)
        elif getattr(names[name], "__module__", None) == libdevice.STUBS.__name__:
            names[name] = getattr(libdevice.STUBS, names[name].__name__)
    current = FunctionType(rewritten.__code__, names, None, rewritten.__defaults__, rewritten.__closure__)
    current.__kwdefaults__ = rewritten.__kwdefaults__
    return current
