"""bfloat16 and float8, which NumPy lacks. The interpreter keeps their bits as integers, and adds those."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from rankwise._torch.compiler.triton_kernels import unobserved

_NARROW = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
_ARITHMETIC = ("binary_op", "unary_op", "create_clampf", "create_fma", "create_dot")

_builder = interpreter.interpreter_builder


def add(scope: Any) -> None:
    for name in _ARITHMETIC:
        scope.set_attr(_builder, name, functools.partial(_in_float32, getattr(_builder, name)))
    for name in ("cast_impl", "create_fp_to_fp"):
        scope.set_attr(_builder, name, functools.partial(_cast, getattr(_builder, name)))
    scope.set_attr(_builder, "get_bf16", lambda value: _narrowed(_builder.get_fp32(value), tl.bfloat16))
    scope.set_attr(_builder, "create_atomic_rmw", functools.partial(_atomic, _builder.create_atomic_rmw))
    reductions = interpreter.ReduceScanOpInterface
    scope.set_attr(reductions, "apply", functools.partialmethod(_reduce, reductions.apply))


def _is_narrow(value: object) -> bool:
    """The result of a comparison keeps its operands' dtype, with other data."""
    if not isinstance(value, interpreter.TensorHandle):
        return False
    return bool(value.dtype.scalar.name in _NARROW and value.data.dtype.kind == "u")


def _widened(value: Any) -> Any:
    if not _is_narrow(value):
        return value
    return interpreter.TensorHandle(_values_of_bits(value.dtype.scalar.name)[value.data], tl.float32)


@functools.cache
def _values_of_bits(name: str) -> Any:
    width = _NARROW[name].itemsize
    with unobserved():
        every = torch.from_numpy(np.arange(256**width, dtype=f"u{width}"))
        return every.view(_NARROW[name]).float().numpy()


def _narrowed(value: Any, dtype: Any) -> Any:
    """Rounds to the nearest. As on a GPU, float8 stops at its largest number."""
    narrow, data = _NARROW[dtype.name], value.data.astype(np.float32)
    if narrow.itemsize == 1:
        data = data.clip(torch.finfo(narrow).min, torch.finfo(narrow).max)
    with unobserved():
        bits = torch.from_numpy(data).to(narrow).view(torch.uint8 if narrow.itemsize == 1 else torch.uint16)
        return interpreter.TensorHandle(bits.numpy(), dtype)


def _in_float32(stock: Callable[..., Any], *arguments: Any) -> Any:
    if not any(map(_is_narrow, arguments)):
        return stock(*arguments)
    result = stock(*map(_widened, arguments))
    # A product has the dtype of its last operand, to which it is added.
    last = [argument for argument in arguments if isinstance(argument, interpreter.TensorHandle)][-1]
    return (
        _narrowed(result, last.dtype.scalar) if _is_narrow(last) and result.data.dtype.kind == "f" else result
    )


def _cast(stock: Callable[..., Any], value: Any, dtype: Any, rounding: Any = None) -> Any:
    if dtype.scalar.name in _NARROW and rounding != interpreter._ir.ROUNDING_MODE.RTZ:
        return _narrowed(_widened(value), dtype.scalar)
    if _is_narrow(value) and dtype.scalar.name not in _NARROW:
        return _builder.cast_impl(_widened(value), dtype)
    return stock(value, dtype, *([rounding] if stock.__name__ == "create_fp_to_fp" else []))


def _reduce(reduction: Any, stock: Callable[..., Any], given: Any) -> Any:
    if not isinstance(given, tuple):
        return stock(reduction, given)
    results = stock(
        reduction, tuple(each.to(tl.float32) if _is_narrow(each.handle) else each for each in given)
    )
    pairs = zip(given, results, strict=True)
    return tuple(result.to(each.dtype) if _is_narrow(each.handle) else result for each, result in pairs)


def _atomic(
    stock: Callable[..., Any], operation: Any, pointers: Any, values: Any, mask: Any, *rest: Any
) -> Any:
    """Lanes with the same address take turns."""
    if not _is_narrow(values) or operation != interpreter._ir.ATOMIC_OP.FADD:
        return stock(operation, pointers, values, mask, *rest)
    before, is_left = np.zeros_like(values.data), mask.data.astype(bool)
    while is_left.any():
        lanes = np.flatnonzero(is_left)
        has_turn = np.zeros_like(is_left)
        has_turn.flat[lanes[np.unique(pointers.data.flat[lanes], return_index=True)[1]]] = True
        is_left &= ~has_turn
        before = interpreter._interpreter.load(pointers.data, has_turn, before, before.dtype)
        sums = _builder.create_fadd(interpreter.TensorHandle(before, values.dtype.scalar), values)
        interpreter._interpreter.store(pointers.data, sums.data, has_turn)
    return interpreter.TensorHandle(before, values.dtype.scalar)
