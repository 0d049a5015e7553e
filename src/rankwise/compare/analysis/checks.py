"""Compares one tensor of the run with the reference's, in the layout that fits best."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from rankwise.compare.analysis.blocks import Block, gap_between
from rankwise.compare.analysis.layouts import Pieces
from rankwise.compare.precision import spacing
from rankwise.compare.recording import LONGEST_AXIS, Key

BLIND_LIMIT = 1.0
"""With this much room, even a tensor of zeros would agree."""


@dataclass(eq=False)
class Check:
    key: Key
    expected: Pieces
    actual: Pieces | None
    noise: float
    limit: float
    gap: float | None = None
    """None if the pieces could not be aligned."""
    fits: list[tuple[Block, Block]] = field(default_factory=list)
    """The reference and the run in each layout that was tried, the closest first."""
    is_only_plausible: bool = False
    """A scalar that agrees only as a mean of the pieces with some unknown weights."""

    @property
    def agrees(self) -> bool:
        return self.gap is not None and self.gap <= self.limit

    @property
    def differs(self) -> bool:
        return self.gap is not None and not self.agrees

    @property
    def is_confirmed(self) -> bool:
        return self.agrees and self.limit < BLIND_LIMIT

    @property
    def is_scalar(self) -> bool:
        return all(math.prod(block.shape) == 1 for block in self.expected.blocks)

    @property
    def is_reordered(self) -> bool:
        fits = self.fits if self.differs else []
        return any(gap_between(expected.in_any_order(), actual) <= self.limit for expected, actual in fits)

    @property
    def is_undeclared_sum(self) -> bool:
        """Whether the run's pieces agree only when added up, though they are not labelled as partial."""
        if self.actual is None or not self.fits or self.actual.entry.summary.form != "plain":
            return False
        expected, actual = self.fits[0]
        return self.agrees and len(actual.axes[0]) < len(expected.axes[0])

    @property
    def ranks_not_finite(self) -> list[int]:
        """Those with a NaN or an infinity, where the reference has none."""
        ranks = set()
        for kind in ("nans", "infinities"):
            if self.actual and not any(getattr(piece.entry.summary, kind) for piece in self.expected.all):
                ranks |= {piece.rank for piece in self.actual.all if getattr(piece.entry.summary, kind)}
        return sorted(ranks)

    @property
    def other_extent(self) -> tuple[int, int] | None:
        """The reference's and the run's number of rows, if nothing else keeps the pieces from fitting."""
        if self.actual is None or self.gap is not None:
            return None
        if len({block.shape[1:] for block in [*self.expected.blocks, *self.actual.blocks]}) > 1:
            return None
        extents = self.expected.rows(), self.actual.rows()
        return None if extents[0] == extents[1] else extents

    @property
    def factor(self) -> float | None:
        """What the reference must be multiplied by to give the run, if that is all that differs."""
        for expected, actual in self.fits:
            row = min(len(expected.axes[0]), len(actual.axes[0])) - 1
            theirs, ours = (
                math.hypot(*(np.linalg.norm(sums[row]) for sums in it.axes)) for it in (expected, actual)
            )
            for factor in (ours / theirs, -ours / theirs) if ours and theirs else ():
                if gap_between(expected.times(factor), actual) <= self.limit:
                    return factor
        return None

    @property
    def other_settings(self) -> dict[str, tuple[str, str]]:
        """The optimizer's settings that differ, each with the reference's value and the run's."""
        expected = next((piece.entry.settings for piece in self.expected.all if piece.entry.settings), {})
        differences = {}
        for piece in self.actual.all if self.actual else ():
            for name, value in piece.entry.settings.items():
                if name != "optimizer" and expected.get(name, value) != value:
                    differences[name] = expected[name], value
        return differences

    @property
    def has_other_dtype(self) -> bool:
        dtypes = {side.entry.summary.dtype for side in (self.expected, self.actual) if side is not None}
        return len(dtypes) > 1 and all(map(spacing, dtypes))

    @functools.cached_property
    def shows_order(self) -> bool:
        """Whether the slices are seen to follow the ranks. Constant values are in every order at once."""
        if not self.agrees or not self.fits or gap_between(*self.fits[0], in_order=True) > self.limit:
            return False
        expected, actual = self.fits[0]
        return all(len(np.unique(expected.axes[axis][0])) > 1 for axis in expected.joined | actual.joined)

    def measure(self, *, in_order: bool = False) -> None:
        """`in_order` is for a tensor whose slices are known to follow the ranks."""
        if self.actual is None:
            return
        if self.key.is_activation and self.is_scalar and all(b.shape == (1,) for b in self.actual.blocks):
            self._measure_scalars(self.actual)
        else:
            self._search(self._fits(self.actual), in_order)
            if self.gap is None and not self.key.is_activation:
                self._search(self._padded_fits(self.actual), in_order)
            if not self.agrees:
                self._pair_off(self.actual)
        if self.ranks_not_finite:
            self.gap = math.inf

    def _measure_scalars(self, actual: Pieces) -> None:
        """A loss is summed or averaged over the pieces, with weights that only the program knows."""
        expected_values, values = _scalars(self.expected), _scalars(actual)
        pairs = itertools.product(_totals(expected_values), _totals(values))
        unweighted = min(abs(other - total) / (abs(total) or abs(other) or 1) for total, other in pairs)
        apart = max(0.0, min(expected_values) - max(values), min(values) - max(expected_values))
        weighted = apart / (max(map(abs, expected_values)) or max(map(abs, values)) or 1)
        self.gap = min(unweighted, weighted)
        self.is_only_plausible = weighted <= self.limit < unweighted

    def _search(self, fits: Iterator[tuple[Block, Block]], in_order: bool) -> None:
        for fit in fits:
            gap = gap_between(*fit, in_order=in_order)
            if self.gap is None or gap < self.gap:
                self.gap = gap
                self.fits.insert(0, fit)
            else:
                self.fits.append(fit)
            if gap <= self.noise:
                break
        if self.agrees:
            del self.fits[1:]

    def _fits(self, actual: Pieces) -> Iterator[tuple[Block, Block]]:
        for expected_layout in self.expected.layouts():
            layouts = [layout for layout in actual.layouts() if layout.shape == expected_layout.shape]
            expected = self.expected.assemble(expected_layout) if layouts else None
            if expected is None or expected.spread > self.limit * expected.norm:
                continue
            for layout in layouts:
                if whole := actual.assemble(layout):
                    yield expected, whole

    def _padded_fits(self, actual: Pieces) -> Iterator[tuple[Block, Block]]:
        """A vocabulary is padded so that it divides. Only the sums along that axis leave the padding out."""
        for expected_layout, layout in itertools.product(self.expected.layouts(), actual.layouts()):
            lengths = list(zip(expected_layout.shape, layout.shape, strict=False))
            longer = [axis for axis, (own, padded) in enumerate(lengths) if own != padded]
            if len(layout.shape) != len(expected_layout.shape) or len(longer) != 1:
                continue
            length, padded = lengths[longer[0]]
            if length < padded < min(2 * length, LONGEST_AXIS):
                expected, whole = self.expected.assemble(expected_layout), actual.assemble(layout)
                if expected is not None and whole is not None:
                    yield expected.along(longer[0], length), whole.along(longer[0], length)

    def _pair_off(self, actual: Pieces) -> None:
        """Batches of unequal shapes make no whole, but one run's microbatches may be the other's ranks."""
        for expected, others in (
            (self.expected.blocks, actual.blocks),
            (self.expected.call_by_call(), actual.call_by_call()),
        ):
            if len(expected) > 1 and [block.shape for block in expected] == [block.shape for block in others]:
                gap = max(map(gap_between, expected, others))
                self.gap = gap if self.gap is None else min(self.gap, gap)


def _scalars(pieces: Pieces) -> list[float]:
    return [float(block.axes[0][0, 0]) for block in pieces.blocks]


def _totals(values: list[float]) -> list[float]:
    return [sum(values) / copies for copies in range(1, len(values) + 1) if len(values) % copies == 0]
