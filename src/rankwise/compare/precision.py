"""How much one operation may round, in each number format."""

_SPACINGS = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
_SPACINGS |= {"complex128": _SPACINGS["float64"], "complex64": _SPACINGS["float32"]}
_ROUNDED_ONCE = ("float16", "bfloat16")
_ROUNDINGS_IN_A_SUM = 16


def spacing(dtype: str) -> float:
    """One unit in the last place, relative to the value; 0 for whole numbers."""
    return _SPACINGS.get(dtype, 0.0)


def rounding(dtype: str) -> float:
    """Kernels add half-precision numbers in float32 and round once. Wider ones round at every addition."""
    return spacing(dtype) * (0.5 if dtype in _ROUNDED_ONCE else _ROUNDINGS_IN_A_SUM)
