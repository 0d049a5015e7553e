"""Whether two tensors can be the two ends of one transfer."""

import enum
import itertools
import math
import operator
import re

from rankwise.records.comm import TensorInfo

_BITS = re.compile(r"\d+")


class Difference(enum.Enum):
    """Each value is the code of the finding."""

    DTYPE = "dtype-mismatch"
    SHAPE = "shape-mismatch"
    LAYOUT = "layout-mismatch"


def difference(one: TensorInfo, other: TensorInfo, *, reduced: bool = False) -> Difference | None:
    """None if they fit."""
    if one == other:
        return None
    counts = math.prod(one.shape), math.prod(other.shape)
    if counts == (0, 0):
        return None
    if one.dtype != other.dtype:
        are_same_bytes = _holds_bytes_of(one, other) or _holds_bytes_of(other, one)
        if are_same_bytes and not reduced:
            return None
        return Difference.DTYPE
    if counts[0] != counts[1] or not _one_flattens_other(one.shape, other.shape):
        return Difference.SHAPE
    if _memory_order(one) != _memory_order(other):
        return Difference.LAYOUT
    return None


def strides_of(tensor: TensorInfo) -> tuple[int, ...]:
    if tensor.strides is not None:
        return tensor.strides
    return tuple(math.prod(tensor.shape[dim + 1 :]) for dim in range(len(tensor.shape)))


def layout_name(tensor: TensorInfo) -> str:
    if len(_memory_order(tensor)) <= 1:
        return "row-major"
    if len(tensor.shape) == 2:
        return "column-major"
    return "channels-last" if len(tensor.shape) > 3 and strides_of(tensor)[1] == 1 else "permuted"


def _holds_bytes_of(raw: TensorInfo, typed: TensorInfo) -> bool:
    """Programs move dtypes that a backend lacks as `view(torch.uint8)`."""
    bits = _BITS.search(typed.dtype)
    if raw.dtype != "uint8" or bits is None or typed.dtype == "int8" or raw.strides or typed.strides:
        return False
    return math.prod(raw.shape) * 8 == math.prod(typed.shape) * int(bits.group())


def _one_flattens_other(one: tuple[int, ...], other: tuple[int, ...]) -> bool:
    first, second = ({1, *itertools.accumulate(shape, operator.mul)} for shape in (one, other))
    return first <= second or second <= first


def _memory_order(tensor: TensorInfo) -> list[tuple[int, int]]:
    """Sizes and strides in a form that is equal exactly when the elements lie in the same order."""
    merged: list[tuple[int, int]] = []
    for size, stride in zip(tensor.shape, strides_of(tensor), strict=True):
        if size == 1:
            continue
        if merged and merged[-1][1] == size * stride:
            merged[-1] = (merged[-1][0] * size, stride)
        else:
            merged.append((size, stride))
    return merged
