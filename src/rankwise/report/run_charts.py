"""The geometry of a test's timeline and memory plots. The template only draws it."""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

from rankwise.records.finding import name_ranks
from rankwise.records.run import MemoryCurve, Timeline, TimelineCall

WIDTH = 1080
_MARGIN = 76
_COLUMNS = 6
_STEP = 164
_BOX_WIDTH, _BOX_HEIGHT = 140, 38
_LANE = 54
_LABEL_CHARACTERS = 20
_MAX_LANES = 16
_PLOT_WIDTH, _PLOT_TOP, _PLOT_BOTTOM = 440, 14, 130


class Box(NamedTuple):
    x: int
    y: int
    op: str
    place: str
    kind: str
    title: str


class TimelineChart(NamedTuple):
    height: int
    lanes: list[tuple[int, int]]
    """Each rank and the height of its line."""
    boxes: list[Box]
    arrows: list[str]
    """SVG paths, from a call that waits to the rank that it waits for."""
    captions: list[str]


class MemoryPlot(NamedTuple):
    curve: MemoryCurve
    allocated: str
    active: str
    budget_y: float | None
    top_bytes: int
    seconds: float


def lay_out_timeline(timeline: Timeline) -> TimelineChart:
    ranks = _shown_ranks(timeline.calls)
    heights = {rank: 8 + lane * _LANE for lane, rank in enumerate(ranks)}
    placed = _in_columns([call for call in timeline.calls if call.rank in heights])
    faults = [column for call, column in placed if call.at_fault]
    last = max((column for _, column in placed), default=0)
    first = max(0, min([last + 1 - _COLUMNS, *(column - 1 for column in faults)]))
    shown = [
        (call, _MARGIN + (column - first) * _STEP)
        for call, column in placed
        if 0 <= column - first < _COLUMNS
    ]
    ends = {call.rank: x + _BOX_WIDTH for call, x in shown}
    arrows = [
        _arrow((x + _BOX_WIDTH, heights[call.rank]), (ends.get(peer, _MARGIN), heights[peer]))
        for call, x in shown
        for peer in call.waits_for
        if peer in heights and peer != call.rank
    ]
    captions = [_describe(call) for call, _ in shown if call.at_fault or call.waits_for]
    if left_out := len(timeline.calls) - len(shown):
        captions.append(f"{left_out:,} other recorded calls are not drawn")
    return TimelineChart(
        height=len(ranks) * _LANE,
        lanes=[(rank, y + _BOX_HEIGHT // 2) for rank, y in heights.items()],
        boxes=[_box(call, x, heights[call.rank]) for call, x in shown],
        arrows=arrows,
        captions=captions,
    )


def plot_memory(curve: MemoryCurve) -> MemoryPlot:
    points = [point for point in curve.points if math.isfinite(point[0])]
    start = min((point[0] for point in points), default=0.0)
    seconds = max((point[0] for point in points), default=0.0) - start
    top = max(1, curve.peak_bytes, curve.budget_bytes or 0, *(max(point[1:]) for point in points))

    def height(size: float) -> float:
        return round(_PLOT_BOTTOM - (_PLOT_BOTTOM - _PLOT_TOP) * size / top, 1)

    def steps(column: int) -> str:
        """Leaves room for the last step, which is often the peak."""
        xs = (_MARGIN + 0.96 * _PLOT_WIDTH * (point[0] - start) / (seconds or 1) for point in points)
        path = "".join(f"H{x:.1f}V{height(point[column])}" for x, point in zip(xs, points, strict=True))
        return f"M{_MARGIN},{_PLOT_BOTTOM}{path}H{_MARGIN + _PLOT_WIDTH}V{_PLOT_BOTTOM}"

    budget_y = None if curve.budget_bytes is None else height(curve.budget_bytes)
    return MemoryPlot(curve, steps(1), steps(2), budget_y, top, seconds)


def _shown_ranks(calls: Sequence[TimelineCall]) -> list[int]:
    awaited = {rank for call in calls for rank in call.waits_for}
    at_fault = {call.rank for call in calls if call.at_fault}
    ranks = {call.rank for call in calls} | awaited
    return sorted(
        sorted(ranks, key=lambda rank: (rank not in awaited, rank not in at_fault, rank))[:_MAX_LANES]
    )


def _in_columns(calls: Sequence[TimelineCall]) -> list[tuple[TimelineCall, int]]:
    """Calls that overlap in time share a column. To scale, most calls would be too short to see."""
    placed, free_from = [], 0
    running: list[tuple[float, int]] = []
    last_columns: dict[int, int] = {}
    for call in sorted(calls, key=lambda call: call.start):
        while running and running[0][0] < call.start:
            free_from = max(free_from, heapq.heappop(running)[1] + 1)
        column = last_columns[call.rank] = max(free_from, last_columns.get(call.rank, -1) + 1)
        heapq.heappush(running, (math.inf if call.end is None else call.end, column))
        placed.append((call, column))
    return placed


def _box(call: TimelineCall, x: int, y: int) -> Box:
    kind = " ".join(filter(None, ("fault" * call.at_fault, "open" * (call.end is None))))
    place = _place(call)
    place = place if len(place) <= _LABEL_CHARACTERS else f"…{place[1 - _LABEL_CHARACTERS :]}"
    return Box(x, y, call.op[:_LABEL_CHARACTERS], place, kind, _describe(call))


def _place(call: TimelineCall) -> str:
    return f"{call.location.path.rpartition('/')[2]}:{call.location.line}" if call.location else ""


def _describe(call: TimelineCall) -> str:
    words = f"rank {call.rank}: {call.op}"
    words += f" on {call.group}" if call.group else ""
    words += f" at {_place(call)}" if call.location else ""
    words += f", {call.start:.3f} s in"
    if call.waits_for:
        return f"{words}, waits for {name_ranks(call.waits_for)}"
    return f"{words}, never finished" if call.end is None else words


def _arrow(start: tuple[int, int], end: tuple[int, int]) -> str:
    """Arrows down bulge further than arrows up, so that the two of a cycle stay apart."""
    from_y, to_y = start[1] + 10, end[1] + _BOX_HEIGHT - 10
    out = max(start[0], end[0]) + (56 if start[1] < end[1] else 26)
    return f"M{start[0]},{from_y} C{out},{from_y} {out},{to_y} {end[0] + 3},{to_y}"
