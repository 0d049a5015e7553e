"""One device's history, as a table of allocations. Snapshots and live tracking both end up here."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rankwise.memory.analysis.kind import Kind
from rankwise.memory.analysis.origin import Provenance
from rankwise.memory.analysis.purposes import Purpose

Numbers = NDArray[np.int64]
Mask = NDArray[np.bool_]

NEVER = 2**62
_SHORTEST_LIFE, _LONGEST_LIFE = 3, 16


class FailedAllocation(NamedTuple):
    """An allocation that the device could not serve."""

    position: int
    size: int
    device_free: int | None
    origin: Provenance


@dataclass(eq=False)
class Trace:
    """A position is the state after that many events. Each array but `times` has a row per allocation.

    An allocation is allocated at positions `born <= p < freed`, and active at `born <= p < released`.
    Those that are older than the trace were born at 0.
    """

    address: Numbers
    size: Numbers
    origin: Numbers
    """An index into `origins`."""
    born: Numbers
    freed: Numbers
    released: Numbers
    times: Numbers
    """Nanoseconds at each position; zeros where the source has no clock."""
    origins: Sequence[Provenance]
    freed_by: dict[int, Provenance] = field(default_factory=dict)
    """For rows whose release a stream put off."""
    failures: Sequence[FailedAllocation] = ()
    labels: dict[int, Kind] = field(default_factory=dict)
    """For rows whose tensor was seen, so that its kind needs no inference."""

    @property
    def end(self) -> int:
        return len(self.times) - 1

    @functools.cached_property
    def allocated(self) -> Numbers:
        return self.level(self.size, self.born, self.freed)

    @functools.cached_property
    def active(self) -> Numbers:
        return self.level(self.size, self.born, self.released)

    @functools.cached_property
    def drawn_active(self) -> Numbers:
        """Without the gap between the two events of an ordinary free, which looks like a hold."""
        gone = np.where(self.released == self.freed + 1, self.freed, self.released)
        return self.level(self.size, self.born, gone)

    def level(self, size: Numbers, born: Numbers, gone: Numbers) -> Numbers:
        """The sum of these allocations at each position."""
        change = np.zeros(self.end + 2, np.int64)
        np.add.at(change, born, size)
        np.subtract.at(change, np.minimum(gone, self.end + 1), size)
        return np.cumsum(change[:-1])

    def since(self, start: int, leaving_out: Mask) -> "Trace":
        """As if recording had begun at `start`, and what was freed by then had never been."""
        is_kept = (self.freed > start) & ~leaving_out
        rows, renumbered = np.flatnonzero(is_kept), np.cumsum(is_kept) - 1
        freed, released = (
            np.where(at == NEVER, NEVER, at - start)[rows] for at in (self.freed, self.released)
        )
        return Trace(
            self.address[rows],
            self.size[rows],
            self.origin[rows],
            np.maximum(self.born[rows] - start, 0),
            freed,
            released,
            self.times[start:],
            self.origins,
            {int(renumbered[row]): origin for row, origin in self.freed_by.items() if is_kept[row]},
            [at._replace(position=at.position - start) for at in self.failures if at.position > start],
        )

    def active_at(self, position: int) -> Mask:
        return (self.born <= position) & (position < self.released)

    def kinds_at(self, position: int) -> Numbers:
        return np.where(self.freed <= position, Kind.HELD, self.kinds)

    def rows_where(self, is_true_of_origin: Sequence[bool]) -> Mask:
        return np.array(is_true_of_origin, bool)[self.origin]

    @functools.cached_property
    def kinds(self) -> Numbers:
        """What the stack says, corrected by how long each allocation lived."""
        said = np.array([origin.kind for origin in self.origins], np.int64)[self.origin]
        in_backward = self.rows_where([origin.backward is not None for origin in self.origins])
        is_kept = self._outlives_run(in_backward)
        is_plain = (said == Kind.OTHER) | (said == Kind.ACTIVATIONS)
        is_state = self.is_for(Purpose.OPTIMIZER_STATE) | self._outlives_run(said == Kind.OPTIMIZER)
        corrections = [
            (is_plain & ~in_backward & self._freed_during(in_backward), Kind.ACTIVATIONS),
            (self.is_for(Purpose.FSDP_REDUCE_SCATTER) & is_kept, Kind.GRADIENTS),
            ((said == Kind.OPTIMIZER) & ~is_state, Kind.TEMPORARIES),
            ((is_plain | (said == Kind.GRADIENTS)) & self._is_short_lived() & ~is_kept, Kind.TEMPORARIES),
        ]
        kinds = np.select([rows for rows, _ in corrections], [int(kind) for _, kind in corrections], said)
        kinds[list(self.labels)] = list(self.labels.values())
        return kinds

    def run_ends(self, rows: Mask) -> Numbers:
        """The position of the last allocation in each unbroken run of these."""
        is_in = rows[self._order]
        is_last: Mask = is_in & ~np.append(is_in[1:], False)[: len(is_in)]
        return self._births[is_last]

    @functools.cached_property
    def _order(self) -> NDArray[np.intp]:
        """The rows born during the trace, oldest first."""
        order = np.argsort(self.born, kind="stable")
        return order[self.born[order] > 0]

    @functools.cached_property
    def _births(self) -> Numbers:
        return self.born[self._order]

    def is_for(self, purpose: Purpose) -> Mask:
        return self.rows_where([origin.purpose is purpose for origin in self.origins])

    def _is_short_lived(self) -> Mask:
        """Life is counted in allocations, not in time, so that a slow machine gives the same answer."""
        later = np.searchsorted(self._births, self.freed) - np.searchsorted(self._births, self.born, "right")
        limit = min(_LONGEST_LIFE, max(_SHORTEST_LIFE, len(self._births) // 8))
        return np.asarray((self.born > 0) & (self.freed != NEVER) & (later <= limit))

    def _outlives_run(self, rows: Mask) -> Mask:
        """Those of the rows that are still there when something outside their run next allocates."""
        outside = np.append(self._births[~rows[self._order]], self.end)
        return rows & (
            self.freed > outside[np.minimum(np.searchsorted(outside, self.born), len(outside) - 1)]
        )

    def _freed_during(self, rows: Mask) -> Mask:
        """Allocations that were freed between two of these."""
        is_in = np.concatenate([[False], rows[self._order], [False]])
        before = np.searchsorted(self._births, self.freed)
        return np.asarray(is_in[before] & is_in[before + 1])


def highest(level: Numbers, start: int, stop: int) -> int:
    """The first position from `start` to `stop`, inclusive, at which the level is highest."""
    return start + int(np.argmax(level[start : stop + 1]))


def thin(levels: Sequence[Numbers], start: int, stop: int, slices: int) -> list[int]:
    """Positions that draw the curves: both ends, and each curve's extremes in each slice."""
    positions = {start, stop}
    edges = np.unique(np.linspace(start, stop + 1, slices + 1).astype(np.int64)).tolist()
    for left, right in itertools.pairwise(edges):
        positions.update(left + int(level[left:right].argmax()) for level in levels)
        positions.add(left + int(levels[0][left:right].argmin()))
    return sorted(positions)
