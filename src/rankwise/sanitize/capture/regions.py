"""Which bytes of its storage a tensor covers."""

from collections.abc import Sequence
from typing import NamedTuple

import torch


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """PyTorch's non-overlapping-and-dense rule: in some order, the elements fill one block exactly."""
    if 0 in shape:
        return True
    expected = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


class Region(NamedTuple):
    start: int
    end: int
    item_size: int = 0
    steps: tuple[tuple[int, int], ...] = ()
    """Strides in bytes and sizes, the longest stride first. Empty when there are no gaps."""

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Region":
        item_size = tensor.element_size()
        start = int(tensor.storage_offset()) * item_size
        if tensor.is_contiguous() or is_dense(tensor.shape, tensor.stride()):
            return cls(start, start + tensor.numel() * item_size)
        dims = zip(tensor.stride(), tensor.shape, strict=True)
        steps = sorted(
            ((stride * item_size, size) for stride, size in dims if stride and size > 1), reverse=True
        )
        return cls(start, start + _reach(steps, item_size), item_size, tuple(steps))

    def overlaps(self, other: "Region") -> bool:
        """Exact if either has no gaps. If both have, only an overlap at a first element is found."""
        if max(self.start, other.start) >= min(self.end, other.end):
            return False
        if not other.steps:
            return self._touches(other.start, other.end)
        if not self.steps:
            return other._touches(self.start, self.end)
        return self._touches(other.start, other.start + 1) or other._touches(self.start, self.start + 1)

    def covers(self, other: "Region") -> bool:
        return not self.steps and self.start <= other.start and other.end <= self.end

    def _touches(self, low: int, high: int) -> bool:
        if not self.steps:
            return self.start < high and low < self.end
        return _any_element_in(low - self.start, high - self.start, self.steps, self.item_size)


def _reach(steps: Sequence[tuple[int, int]], item_size: int) -> int:
    return item_size + sum(stride * (size - 1) for stride, size in steps)


def _any_element_in(low: int, high: int, steps: Sequence[tuple[int, int]], item_size: int) -> bool:
    if not steps:
        return low < item_size and high > 0
    (stride, size), inner = steps[0], steps[1:]
    first = max(0, (low - _reach(inner, item_size)) // stride + 1)
    last = min(size - 1, (high - 1) // stride)
    return any(
        _any_element_in(low - index * stride, high - index * stride, inner, item_size)
        for index in range(first, last + 1)
    )
