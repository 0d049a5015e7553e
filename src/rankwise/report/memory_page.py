"""The offline page of `rankwise memory`: each device's timeline, where a peak leads to its lines."""

from collections.abc import Sequence
from typing import NamedTuple

from rankwise.records.finding import Finding, shown_path
from rankwise.records.memory import Comparison, DeviceTimeline
from rankwise.report.pages import render_page
from rankwise.support.frames import installed_path

_LINES_SHOWN = 25
_GRID_LINES = 4
_MOST_PATH_PARTS = 3


class _Chart(NamedTuple):
    """Maps events and bytes to the coordinates of the drawing."""

    timeline: DeviceTimeline
    left: int = 80
    right: int = 980
    top: int = 24
    bottom: int = 270

    @property
    def grid(self) -> range:
        """Round sizes, up to one that lies above every curve."""
        step = 2 ** (self.timeline.device.peak_reserved_bytes // (_GRID_LINES + 2)).bit_length()
        return range(0, self.timeline.device.peak_reserved_bytes + step + 1, step)

    def x(self, event: int) -> float:
        return round(self.left + (self.right - self.left) * event / max(1, self.timeline.device.events), 1)

    def y(self, size: int) -> float:
        return round(self.bottom - (self.bottom - self.top) * size / self.grid[-1], 1)

    def path(self, column: int) -> str:
        """Steps from the baseline and back to it, since memory changes only at events."""
        steps = (f"H{self.x(point[0])}V{self.y(point[column])}" for point in self.timeline.points)
        return f"M{self.left} {self.bottom}{''.join(steps)}H{self.right}V{self.bottom}"


def _short(path: str) -> str:
    """A long path from another machine keeps its last folder. The page has the whole of it as a tooltip."""
    shown = shown_path(path)
    parts = shown.replace("\\", "/").split("/")
    if installed_path(path) or len(parts) <= _MOST_PATH_PARTS:
        return shown
    return "/".join(["…", *parts[-2:]])


def render_memory_page(
    timelines: Sequence[DeviceTimeline],
    findings: Sequence[Finding],
    comparison: Comparison | None,
    remarks: Sequence[str],
    title: str = "",
) -> bytes:
    of_snapshots = "Memory snapshots" if len({it.device.file for it in timelines}) > 1 else "Memory snapshot"
    return render_page(
        "memory",
        title=title or of_snapshots,
        charts=[_Chart(timeline) for timeline in timelines],
        findings=findings,
        comparison=comparison,
        remarks=remarks,
        lines_shown=_LINES_SHOWN,
        short=_short,
    )
