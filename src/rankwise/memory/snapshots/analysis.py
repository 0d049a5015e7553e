"""Explains snapshot files."""

import dataclasses
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import msgspec

from rankwise.memory.analysis.explain import out_of_memory
from rankwise.memory.analysis.holdings import bytes_by_kind, holdings_of, located
from rankwise.memory.analysis.kind import Kind
from rankwise.memory.analysis.leaks import find_leak
from rankwise.memory.analysis.origin import Provenance, forward_operator, read_stack
from rankwise.memory.analysis.replay import DeviceHistory
from rankwise.memory.analysis.spikes import SUMMING_HINT, find_spike, spike_finding
from rankwise.memory.analysis.trace import Trace, highest, thin
from rankwise.memory.snapshots.reading import MAX_FILE_BYTES, PastedStack, read_snapshot
from rankwise.memory.snapshots.sources import Sources
from rankwise.records.finding import Finding
from rankwise.records.memory import DeviceMemory, DeviceTimeline, Moment
from rankwise.support.frames import Route
from rankwise.support.units import format_size

_FAILURES_SHOWN = 3
_PEAK_SLICES = 10
_CURVE_SLICES = 500


class Analysis(NamedTuple):
    timelines: list[DeviceTimeline]
    findings: list[Finding]
    remark: str = ""
    """For a file that holds no device."""


def analyse_file(path: Path, max_bytes: int = MAX_FILE_BYTES) -> Analysis:
    content = read_snapshot(path, max_bytes)
    if isinstance(content, PastedStack):
        return _explain_stack(content, path)
    analysis = Analysis([], [], "" if content else f"{path}: no device memory was in use or recorded")
    for index, history in content.items():
        history = history._replace(trace=_with_forward_lines(history.trace))
        sources = Sources(history.trace.origins)
        analysis.timelines.append(timeline_of(history, str(path), index, sources))
        analysis.findings.extend(
            map(sources.add_to_finding, _findings(history, f"on device {index} in {path}"))
        )
    return analysis


def _explain_stack(pasted: PastedStack, path: Path) -> Analysis:
    origin = read_stack(pasted.stack)
    size = "" if pasted.size is None else f" of {format_size(pasted.size)}"
    what = origin.what or origin.kind.label
    if not origin.is_gradient_sum:
        at = f" at {origin.line[0]}:{origin.line[1]}" if origin.line else ""
        return Analysis([], [], f"{path}: the allocation{size}{at} is for {what}")
    finding = Finding(
        code="memory-spike",
        severity="warning",
        message=f"the allocation{size} in {path} is {what}",
        locations=located(origin.route, "", is_local=False),
        hint=SUMMING_HINT,
    )
    return Analysis([], [finding])


def _with_forward_lines(trace: Trace) -> Trace:
    """A snapshot does not link backward to forward. But if only one line ran an operator, it is that one."""
    lines: defaultdict[str, set[Route]] = defaultdict(set)
    for origin in trace.origins:
        if origin.route and origin.operator and origin.backward is None and origin.kind is not Kind.OPTIMIZER:
            lines[origin.operator.strip("_")].add(origin.route)

    def linked(origin: Provenance) -> Provenance:
        if origin.line or origin.backward is None:
            return origin
        candidates = lines[forward_operator(origin.backward.node)]
        if len(candidates) != 1:
            return origin
        return origin._replace(route=next(iter(candidates)), what=f"{origin.what}, probably of this line")

    return dataclasses.replace(trace, origins=[linked(origin) for origin in trace.origins])


def timeline_of(history: DeviceHistory, file: str, index: int, sources: Sources) -> DeviceTimeline:
    trace = history.trace
    top = highest(trace.allocated, 0, trace.end)
    peaks = {position: _moment(trace, position, sources) for position in sorted({top, *_high_points(trace)})}
    device = DeviceMemory(
        file=file,
        index=index,
        peak_bytes=int(trace.allocated[top]),
        peak_active_bytes=int(trace.active.max()),
        peak_reserved_bytes=int(history.reserved.max()),
        start_bytes=int(trace.allocated[0]),
        final_bytes=int(trace.allocated[-1]),
        events=trace.end,
        out_of_memory_events=len(trace.failures),
        fragmentation=history.fragmentation,
        peak=peaks[top],
    )
    levels = (trace.allocated, trace.drawn_active, history.reserved)
    points = tuple(
        (at, int(levels[0][at]), int(levels[1][at]), int(levels[2][at]))
        for at in thin(levels, 0, trace.end, _CURVE_SLICES)
    )
    failures = tuple(failure.position for failure in trace.failures[-100:])
    return DeviceTimeline(device=device, points=points, peaks=tuple(peaks.values()), failures=failures)


def _high_points(trace: Trace) -> set[int]:
    """The top of each slice of the curve, unless something higher is close by."""
    width = trace.end // _PEAK_SLICES + 1
    tops = {highest(trace.allocated, left, left + width - 1) for left in range(0, trace.end + 1, width)}
    reach = max(1, width // 8)
    return {top for top in tops if top == highest(trace.allocated, max(0, top - reach), top + reach)}


def _moment(trace: Trace, position: int, sources: Sources) -> Moment:
    holdings = holdings_of(trace, trace.active_at(position), trace.kinds_at(position))
    return Moment(
        event=position,
        seconds=int(trace.times[position] - trace.times[0]) / 1e9 if trace.times[0] else None,
        allocated_bytes=int(trace.allocated[position]),
        active_bytes=int(trace.active[position]),
        kinds=bytes_by_kind(holdings),
        holdings=tuple(map(sources.add_to_holding, holdings)),
    )


def _findings(history: DeviceHistory, where: str) -> list[Finding]:
    trace = history.trace
    findings = [
        out_of_memory(trace, failure, where, is_local=False, reserved=int(history.reserved[failure.position]))
        for failure in trace.failures[-_FAILURES_SHOWN:]
    ]
    if len(trace.failures) > _FAILURES_SHOWN:
        earlier = f"{len(trace.failures) - _FAILURES_SHOWN:,} earlier out-of-memory events are not shown"
        findings[0] = msgspec.structs.replace(
            findings[0], details=f"{findings[0].details}\n{earlier}".strip()
        )
    if spike := find_spike(trace, 0, trace.end):
        findings.append(spike_finding(spike, where, is_local=False))
    is_step = [origin.kind is Kind.OPTIMIZER and origin.backward is None for origin in trace.origins]
    step_ends = trace.run_ends(trace.rows_where(is_step)).tolist()
    if leak := find_leak(trace, step_ends, where, severity="warning", is_local=False):
        findings.append(leak)
    return findings
