"""CUDA's library of mathematical functions, which Triton's interpreter lacks."""

import re
from collections.abc import Callable
from typing import Any

import torch
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as for_cuda
from triton.runtime import interpreter

from rankwise._torch.compiler.triton_kernels import unobserved
from rankwise.virtual import state

STUBS = libdevice
"""Its functions are empty. Triton's compiler puts a vendor's in their place."""

_AS_IN_TORCH = (
    "abs acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc erfinv exp exp2 expm1 floor "
    "fmod hypot isinf isnan ldexp lgamma log log10 log1p log2 nextafter pow rsqrt signbit sin sinh sqrt tan "
    "tanh trunc"
)
_FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    **{name: getattr(torch, name) for name in _AS_IN_TORCH.split()},
    **{name: getattr(torch.special, f"bessel_{name}") for name in ("j0", "j1", "y0", "y1")},
    **dict.fromkeys(("rint", "llrint", "nearbyint", "float2int_rn", "double2int_rn"), torch.round),
    **dict.fromkeys(("round", "llround"), lambda x: x.trunc() + (2 * x.frac()).trunc()),
    **dict.fromkeys(("finitef", "isfinited"), torch.isfinite),
    **dict.fromkeys(("fast_dividef", "div_rn"), torch.div),
    **dict.fromkeys(("fma", "fma_rn"), lambda x, y, z: x * y + z),
    "add_rn": torch.add,
    "sub_rn": torch.sub,
    "mul_rn": torch.mul,
    "rcp_rn": torch.reciprocal,
    "sqrt_rn": torch.sqrt,
    "rsqrt_rn": torch.rsqrt,
    "cbrt": lambda x: x.abs().pow(1 / 3).copysign(x),
    "cospi": lambda x: (x * torch.pi).cos(),
    "sinpi": lambda x: (x * torch.pi).sin(),
    "exp10": lambda x: 10**x,
    "cyl_bessel_i0": torch.special.i0,
    "cyl_bessel_i1": torch.special.i1,
    "erfcx": torch.special.erfcx,
    "normcdf": torch.special.ndtr,
    "normcdfinv": torch.special.ndtri,
    "saturatef": lambda x: x.clamp(0, 1),
}
_FAST = re.compile(r"fast_(sin|cos|tanh?|log2|log10|log|exp10|exp|pow)f")


def add(scope: Any) -> None:
    for name, function in list(vars(for_cuda).items()):
        if interpreter.tl.core.is_builtin(function):
            scope.set_attr(for_cuda, name, _interpreted(name, function, scope))
            if hasattr(STUBS, name):
                scope.set_attr(STUBS, name, getattr(for_cuda, name))


def _interpreted(name: str, function: Callable[..., Any], scope: Any) -> Callable[..., Any]:
    """Triton's function checks the dtypes and picks the result's. It asks the builder for the values."""

    def compute(library: str, path: str, symbol: str, operands: list[Any], dtype: Any, is_pure: bool) -> Any:
        kernel = _FUNCTIONS.get(fast[1] if (fast := _FAST.fullmatch(name)) else name)
        if kernel is None:
            raise NotImplementedError(state.unsupported(f"libdevice.{name}"))
        with unobserved():
            tensors = [torch.from_numpy(operand.data.copy()) for operand in operands]
            result = kernel(
                *(each.double() if each.is_floating_point() else each for each in tensors)
            ).numpy()
        return interpreter.TensorHandle(result.astype(interpreter._get_np_dtype(dtype)), dtype.scalar)

    def call(*arguments: Any, **options: Any) -> Any:
        scope.set_attr(interpreter.interpreter_builder, "create_extern_elementwise", compute)
        return function(*arguments, **options | {"_semantic": interpreter.interpreter_semantic})

    return call
