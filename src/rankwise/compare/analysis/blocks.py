"""Arithmetic on summaries: joining and adding them as their tensors would be, and measuring gaps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from rankwise.compare.recording import LONGEST_AXIS, Summary
from rankwise.compare.summarising import Floats, sums_by_axis


@dataclass(frozen=True)
class Block:
    """A tensor, or a part of one, as far as summaries tell."""

    shape: tuple[int, ...]
    axes: tuple[Floats, ...]
    """A row of sums for each axis, and a second of magnitudes unless partial sums have made them unknown."""
    norm: float
    joined: frozenset[int] = frozenset()
    """The axes along which it was put together, so that the order along them is a guess."""
    spread: float = 0.0
    """The norm of the difference between what were taken for copies."""

    @classmethod
    def of(cls, summary: Summary) -> "Block":
        rows = 1 if summary.form == "partial" else 2
        return cls(summary.shape, tuple(sums[:rows] for sums in sums_by_axis(summary)), summary.norm)

    @property
    def is_constant(self) -> bool:
        return math.isclose(abs(self.axes[0][0].sum()), self.norm * math.sqrt(math.prod(self.shape)))

    def times(self, factor: float) -> "Block":
        factors = np.array([[factor], [abs(factor)]])
        axes = tuple(sums * factors[: len(sums)] for sums in self.axes)
        return replace(self, axes=axes, norm=self.norm * abs(factor), spread=self.spread * abs(factor))

    def along(self, axis: int, length: int) -> "Block":
        """The sums for the first indices of one axis, in their order."""
        return Block((length,), (self.axes[axis][:, :length],), self.norm, spread=self.spread)

    def in_any_order(self) -> "Block":
        return replace(self, joined=frozenset(range(len(self.shape))))


def joined(blocks: Sequence[Block], axis: int) -> Block:
    shape = list(blocks[0].shape)
    shape[axis] = sum(block.shape[axis] for block in blocks)
    rows = _common_rows(blocks)
    axes = []
    for index in range(len(shape)):
        parts = [block.axes[index][:rows] for block in blocks]
        if index != axis:
            axes.append(np.sum(parts, axis=0))
        elif shape[axis] > LONGEST_AXIS:
            axes.append(np.concatenate(parts, axis=1).sum(axis=1, keepdims=True))
        else:
            axes.append(np.concatenate(parts, axis=1))
    return _made_of(blocks, tuple(shape), axes, frozenset([axis]))


def added(blocks: Sequence[Block], *, are_disjoint: bool = False) -> Block:
    rows = _common_rows(blocks) if are_disjoint else 1
    shape = blocks[0].shape
    axes = [np.sum([block.axes[axis][:rows] for block in blocks], axis=0) for axis in range(len(shape))]
    return _made_of(blocks, shape, axes, frozenset())


def one_of(copies: Sequence[Block]) -> Block:
    first = copies[0]
    spreads = [gap_between(first, other) * (first.norm or other.norm) for other in copies[1:]]
    return replace(first, spread=max(*spreads, *(copy.spread for copy in copies)))


def gap_between(reference: Block, other: Block, *, in_order: bool = False) -> float:
    """An estimate of |other - reference| / |reference|, for blocks of one shape."""
    norm = reference.norm or other.norm or other.spread
    if not norm:
        return 0.0
    rows = _common_rows([reference, other])
    gap = other.spread / norm
    for axis, (expected, actual) in enumerate(zip(reference.axes, other.axes, strict=True)):
        expected, actual = expected[:rows], actual[:rows]
        if not in_order and axis in reference.joined | other.joined:
            expected, actual = np.sort(expected), np.sort(actual)
        # Values of one sign make sums far larger than the norm, and their errors add up likewise.
        scales = np.maximum(_row_norms(expected if reference.norm else actual), norm)
        gap = max(gap, float((_row_norms(actual - expected) / scales).max()))
    return gap


def _row_norms(rows: Floats) -> Floats:
    norms: Floats = np.sqrt(np.square(rows).sum(axis=1))
    return norms


def _common_rows(blocks: Sequence[Block]) -> int:
    return min(len(block.axes[0]) for block in blocks)


def _made_of(
    blocks: Sequence[Block], shape: tuple[int, ...], axes: list[Floats], along: frozenset[int]
) -> Block:
    norm = math.hypot(*(block.norm for block in blocks))
    spread = math.hypot(*(block.spread for block in blocks))
    return Block(shape, tuple(axes), norm, along.union(*(block.joined for block in blocks)), spread)
