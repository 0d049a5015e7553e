"""The geometry of a comparison's plot: each tensor's gap against its noise, by module and step."""

import itertools
import math
from typing import NamedTuple

from rankwise.records.gaps import Gap, Gaps
from rankwise.report.run_charts import WIDTH

_LEFT, _TOP, _BOTTOM = 76, 14, 214
_SMALLEST_POWER, _LARGEST_POWER = -9, 1


class Dot(NamedTuple):
    x: float
    y: float
    is_over: bool
    title: str


class GapChart(NamedTuple):
    dots: list[Dot]
    noise: str
    limit: str
    """SVG paths."""
    steps: list[tuple[float, int]]
    """Where each step begins, and its number."""
    powers: list[tuple[float, int]]
    """The heights of the powers of ten."""


def plot_gaps(gaps: Gaps) -> GapChart:
    width = (WIDTH - _LEFT) / max(1, len(gaps.points))
    placed = [(round(_LEFT + index * width, 2), point) for index, point in enumerate(gaps.points)]

    def path(sizes: list[float]) -> str:
        moves = (f"{x},{_height(size)} h{width:.2f}" for (x, _), size in zip(placed, sizes, strict=True))
        return "M" + " L".join(moves)

    by_step = itertools.groupby(placed, key=lambda item: item[1].step)
    return GapChart(
        dots=[
            Dot(round(x + width / 2, 2), _height(it.gap), it.gap > it.limit, _title(it)) for x, it in placed
        ],
        noise=path([point.noise for point in gaps.points]),
        limit=path([point.limit for point in gaps.points]),
        steps=[(next(items)[0], step) for step, items in by_step],
        powers=[(_height(10.0**power), power) for power in range(_SMALLEST_POWER + 1, _LARGEST_POWER, 2)],
    )


def _height(size: float) -> float:
    power = min(math.log10(size), _LARGEST_POWER) if size > 10.0**_SMALLEST_POWER else _SMALLEST_POWER
    return round(
        _BOTTOM - (_BOTTOM - _TOP) * (power - _SMALLEST_POWER) / (_LARGEST_POWER - _SMALLEST_POWER), 1
    )


def _title(point: Gap) -> str:
    return f"step {point.step}, {point.phase} of {point.name}: gap {point.gap:.2g}, noise {point.noise:.2g}"
