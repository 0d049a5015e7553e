"""Overloads and dtypes that a GPU's kernels have and the CPU's lack, computed in a wider dtype."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rankwise.virtual import state

_HALVES = (torch.float16, torch.bfloat16)
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_MISSING_DTYPES = {
    "histc": _INTEGERS,
    "avg_pool3d": _HALVES,
    "avg_pool3d_backward": _HALVES,
    "multi_margin_loss": _HALVES,
    "multi_margin_loss_backward": _HALVES,
    "multilabel_margin_loss_forward": _HALVES,
    "multilabel_margin_loss_backward": _HALVES,
    "polygamma": (torch.float16,),
    "round.decimals": (torch.float16,),
    **{
        f"_upsample_{method}2d_aa{direction}": _HALVES
        for method in ("bilinear", "bicubic")
        for direction in ("", "_backward")
    },
}


def register(aten: torch.library.Library, key: str) -> None:
    for name in ("mm", "bmm", "addmm", "baddbmm"):
        for overload in ("dtype", "dtype_out"):
            kernel = functools.partial(_product, getattr(torch, name))
            aten.impl(f"{name}.{overload}", kernel, key, allow_override=True)
    for name, dtypes in _MISSING_DTYPES.items():
        narrow = torch.library.get_kernel(f"aten::{name}", key)
        kernel = functools.partial(_widened, narrow.call_boxed, dtypes)
        aten.impl(name, kernel, key, with_keyset=True, allow_override=True)


def _product(
    multiply: Callable[..., Tensor], *arguments: Any, out: Tensor | None = None, **scales: Any
) -> Tensor:
    """A matrix product with `out_dtype`. The arguments are an optional addend, two factors and that dtype."""
    *addends, first, second, dtype = arguments
    if first.dtype != second.dtype:
        raise RuntimeError(f"the factors must have the same dtype, but got {first.dtype} and {second.dtype}")
    if dtype != first.dtype and not (dtype == torch.float32 and first.dtype in _HALVES):
        raise RuntimeError("out_dtype must be the factors' dtype, or float32 for float16 and bfloat16")
    if any(addend.dtype not in (dtype, first.dtype) for addend in addends):
        raise RuntimeError("the addend's dtype must be out_dtype or that of the factors")
    with torch.autocast(state.kind, enabled=False):
        return multiply(*(tensor.to(dtype) for tensor in (*addends, first, second)), **scales, out=out)


def _widened(
    kernel: Callable[..., Any],
    missing: tuple[torch.dtype, ...],
    keys: object,
    *arguments: Any,
    **options: Any,
) -> Any:
    dtype = next(argument.dtype for argument in arguments if isinstance(argument, Tensor))
    if dtype not in missing:
        return kernel(keys, *arguments, **options)
    wide = torch.float32 if dtype.is_floating_point else torch.float64
    results = kernel(keys, *(_cast(argument, dtype, wide) for argument in arguments), **options)
    if isinstance(results, tuple):
        return tuple(_cast(result, wide, dtype) for result in results)
    return _cast(results, wide, dtype)


def _cast(value: object, old: torch.dtype, new: torch.dtype) -> object:
    return value.to(new) if isinstance(value, Tensor) and value.dtype == old else value
