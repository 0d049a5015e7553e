"""How far the reference moves when it is only rounded differently, and so how far a correct run may be."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence

from rankwise.compare.analysis.blocks import Block, gap_between
from rankwise.compare.analysis.layouts import Piece
from rankwise.compare.analysis.pairing import pieces_by_key
from rankwise.compare.precision import rounding, spacing
from rankwise.compare.recording import Key, RankRecording, kept_length

_MARGIN = 6
_LEAST_NOISE = 1e-14
_RARITY = 100
"""Room is made for a gradient as near to zero as one tensor in this many has."""
_MANY_FLIPS = 20


def measure_noise(
    reference: Sequence[RankRecording], repeats: Iterable[Sequence[RankRecording]]
) -> dict[Key, float]:
    """For each tensor, its largest gap in the repeats. It is 1 where a repeat has other pieces."""
    expected = pieces_by_key(reference)
    noise = dict.fromkeys(expected, 0.0)
    for repeat in repeats:
        repeated = pieces_by_key(repeat)
        for key, pieces in expected.items():
            noise[key] = max(noise[key], _gap(pieces, repeated.get(key, [])))
    return noise


def _gap(expected: list[Piece], repeated: list[Piece]) -> float:
    if [piece.entry.summary.shape for piece in expected] != [piece.entry.summary.shape for piece in repeated]:
        return 1.0
    errors, norms = [], []
    for first, second in zip(expected, repeated, strict=True):
        one, other = Block.of(first.entry.summary), Block.of(second.entry.summary)
        norms.append(one.norm or other.norm)
        errors.append(gap_between(one, other) * norms[-1])
    return math.hypot(*errors) / (math.hypot(*norms) or 1)


class Noise:
    """The measured noise, raised where two samples of it could be too low by chance."""

    def __init__(self, measured: Mapping[Key, float], expected: Mapping[Key, list[Piece]]) -> None:
        self._measured = measured
        self._expected = expected
        peers: dict[tuple[int, str], list[float]] = {}
        for key, value in measured.items():
            peers.setdefault((key.step, key.phase), []).append(value)
        self._typical = {group: statistics.median_low(values) for group, values in peers.items()}
        self._drift = 1.0
        self._update_errors = 0.0
        self._update_noise = 0.0

    def of(self, key: Key) -> float:
        entries = [piece.entry for piece in self._expected[key]]
        dtype = entries[0].summary.dtype
        noise = max(self._measured.get(key, 0.0), rounding(dtype), _LEAST_NOISE)
        if key.phase == "gradient":
            noise = max(noise, self._typical.get((key.step, key.phase), 0.0))
        if change := math.hypot(*(entry.summary.norm for entry in entries)):
            # A small update is lost in the last place of the parameter that it changes.
            noise = max(
                noise, spacing(dtype) / 4 * math.hypot(*(entry.base_norm for entry in entries)) / change
            )
        return noise if key.phase == "init" else noise * self._drift

    def limit(self, key: Key) -> float:
        """The ratio of two random gaps varies the more, the fewer numbers they are made of."""
        shapes = (piece.entry.summary.shape for piece in self._expected[key])
        count = max(1, *(math.prod(map(kept_length, shape)) for shape in shapes))
        return self.of(key) * _MARGIN * (1 + 4 / count**2)

    def _elements(self, key: Key) -> int:
        return max(1, *(math.prod(piece.entry.summary.shape) for piece in self._expected[key]))

    def limit_for_adaptive_update(self, key: Key, gradient_gap: float | None) -> float:
        """Adam divides each gradient by its own size, so one near zero turns noise into a full step."""
        count, noise = self._elements(key), self.of(key)
        if gradient_gap is None:
            gradient_gap = min(noise, rounding("bfloat16"))
        expected_flips = gradient_gap * count
        most_flips = expected_flips + 4 * math.sqrt(expected_flips) + 2
        room = min(2 * math.sqrt(most_flips / count), _RARITY * gradient_gap * math.sqrt(count))
        if expected_flips < _MANY_FLIPS:
            return self.limit(key) + room
        # Many flips make a steady gap, which grows only as the root of the gradients' noise.
        return math.hypot(math.sqrt(_MARGIN) * noise, room)

    def accept_updates(self, gaps: Iterable[tuple[Key, float, float]]) -> None:
        """Parameters that have parted further than in the repeats make all that follows noisier.

        Each item is an update's key, gap and norm.
        """
        for key, gap, norm in gaps:
            self._update_errors += (gap * norm) ** 2
            self._update_noise += (self.of(key) / self._drift * norm) ** 2
        if self._update_noise:
            self._drift = max(1.0, math.sqrt(self._update_errors / self._update_noise))
