"""Makes summaries from arrays, one block at a time, so that a large tensor is never copied whole."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from rankwise.compare.recording import Form, Summary, kept_length

Floats = NDArray[np.float64]
Region = tuple[slice, ...]

_BLOCK_ELEMENTS = 2**17


def regions(shape: tuple[int, ...]) -> Iterator[Region]:
    """Blocks that cover the shape, each small enough for a processor's cache."""
    if math.prod(shape) <= _BLOCK_ELEMENTS:
        yield tuple(slice(0, length) for length in shape)
        return
    rows = max(1, _BLOCK_ELEMENTS // math.prod(shape[1:]))
    for start in range(0, shape[0], rows):
        for rest in regions(shape[1:]):
            yield (slice(start, min(start + rows, shape[0])), *rest)


class Summariser:
    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape = shape
        self._axes = [np.zeros((2, kept_length(length))) for length in shape]
        self._squares = 0.0
        self._nans = 0
        self._infinities = 0

    def add(self, region: Region, values: Floats) -> None:
        if values.size == 0:
            return
        with np.errstate(all="ignore"):
            squares = _sum_of_squares(values)
            if not math.isfinite(squares):
                self._nans += int(np.isnan(values).sum())
                self._infinities += int(np.isinf(values).sum())
                # A mask may hold float64's lowest number, whose square has no room.
                values = np.nan_to_num(values, posinf=0, neginf=0).clip(-1e100, 1e100)
                squares = _sum_of_squares(values)
        self._squares += squares
        self._add_row(0, region, values)
        self._add_row(1, region, np.abs(values))

    def summary(self, dtype: str, form: Form = "plain") -> Summary:
        sums = np.concatenate(self._axes, axis=1).astype("<f8").tobytes()
        return Summary(self._shape, dtype, sums, math.sqrt(self._squares), self._nans, self._infinities, form)

    def _add_row(self, row: int, region: Region, values: Floats) -> None:
        for axis in reversed(range(values.ndim)):
            sums = values.reshape(-1, values.shape[-1]).sum(axis=0)
            if kept_length(self._shape[axis]) == self._shape[axis]:
                self._axes[axis][row, region[axis]] += sums
            else:
                self._axes[axis][row] += sums.sum()
            values = values.sum(axis=-1)


def sums_by_axis(summary: Summary) -> list[Floats]:
    """For each axis, an array of two rows: sums of values and of magnitudes."""
    rows = np.frombuffer(summary.sums, dtype="<f8").reshape(2, -1)
    ends = np.cumsum([kept_length(length) for length in summary.shape])
    return np.split(rows, ends[:-1], axis=1)


def change_between(before: Summary, after: Summary) -> Summary:
    """Stands for `after - before`. Its second row sums the changes, each with the sign of its value."""
    axes = [new - old for old, new in zip(sums_by_axis(before), sums_by_axis(after), strict=True)]
    # With signs that are as good as random, sums have about the norm of what was summed.
    norm = math.sqrt(_sum_of_squares(max(axes, key=lambda sums: sums.size)[1]))
    sums = np.concatenate(axes, axis=1).astype("<f8").tobytes()
    return Summary(after.shape, after.dtype, sums, norm, after.nans, after.infinities, after.form)


def _sum_of_squares(values: Floats) -> float:
    # Not `dot`, whose result depends on the machine and which may start threads.
    return float(np.square(values).sum())
