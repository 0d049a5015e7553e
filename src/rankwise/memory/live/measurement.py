"""Joins what a tracker noted with what was recorded, and draws the conclusions."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from rankwise.memory.analysis.budget import Budget
from rankwise.memory.analysis.explain import out_of_memory
from rankwise.memory.analysis.judge import BudgetJudge, Span
from rankwise.memory.analysis.leaks import find_leak
from rankwise.memory.analysis.usage import Usage
from rankwise.memory.live.census import Labels, apply_labels
from rankwise.memory.live.listening import listeners, on_rank
from rankwise.memory.live.recording import Mark, Recorded
from rankwise.records.finding import Finding, Severity, has_error
from rankwise.records.ignoring import is_ignored
from rankwise.records.run import MemoryCurve
from rankwise.support.frames import Line


class Visit(NamedTuple):
    name: str
    start: Mark
    stop: Mark
    budget: Budget | None
    line: Line | None
    is_later: bool


@dataclass
class Notes:
    budget: Budget | None
    line: Line | None
    visits: list[Visit] = field(default_factory=list)
    marked_steps: list[Mark] = field(default_factory=list)
    optimizer_steps: list[Mark] = field(default_factory=list)
    labels: list[tuple[Mark, Labels]] = field(default_factory=list)

    @property
    def has_budget(self) -> bool:
        return self.budget is not None or any(visit.budget is not None for visit in self.visits)


class Measurement(NamedTuple):
    usage: Usage
    phases: dict[str, Usage]
    findings: list[Finding]
    curves: list[MemoryCurve]
    has_budget: bool

    @property
    def out_of_memory(self) -> Finding | None:
        return next((finding for finding in self.findings if finding.code == "out-of-memory"), None)

    @property
    def error(self) -> Finding | None:
        """The one to raise, which names the others."""
        errors = [finding for finding in self.findings if finding.severity == "error"]
        if not errors:
            return None
        lines = [*errors[0].details.splitlines(), *(f"also {other.headline}" for other in errors[1:])]
        return msgspec.structs.replace(errors[0], details="\n".join(lines))

    @property
    def warnings(self) -> list[Finding]:
        """Those worth showing. A spike that fits inside a budget needs nobody's attention."""
        is_quiet = self.has_budget and not has_error(self.findings)
        warnings = [finding for finding in self.findings if finding.severity == "warning"]
        return [warning for warning in warnings if not (is_quiet and warning.code == "memory-spike")]


def measure(devices: Sequence[Recorded], notes: Notes, *, ran_out: bool) -> Measurement:
    """Budgets hold on each device. The figures are those of the device with the highest peak."""
    each = [_measure_device(device, notes, ran_out) for device in devices]
    each.sort(key=lambda measurement: -measurement.usage.peak_active_bytes)
    findings = each[0].findings
    findings += [
        finding for other in each[1:] for finding in other.findings if finding.code != "slack-budget"
    ]
    rank = listeners[-1].rank
    wanted = [on_rank(finding, rank) for finding in findings if not is_ignored(finding)]
    return each[0]._replace(
        findings=sorted(wanted, key=lambda finding: finding.severity != "error"),
        curves=[
            msgspec.structs.replace(curve, rank=rank) for measurement in each for curve in measurement.curves
        ],
    )


def _measure_device(device: Recorded, notes: Notes, ran_out: bool) -> Measurement:
    trace, at = device.trace, device.position_of
    apply_labels(trace, ((at(mark), labels.get(device.device, {})) for mark, labels in notes.labels))
    verdict = BudgetJudge(device.device, trace, device.capacity, device.stream_lines)
    whole = Span("", 0, trace.end, notes.budget, notes.line, is_later=True)
    phases: defaultdict[str, list[Span]] = defaultdict(list)
    for visit in notes.visits:
        phases[visit.name].append(Span(visit.name, at(visit.start), at(visit.stop), *visit[3:]))

    findings = _failure(device) if ran_out else []
    for visits in [*phases.values(), [whole]]:
        findings += verdict.check(visits)
    if not any(finding.code == "memory-spike" for finding in findings):
        findings += verdict.spike(whole)
    findings += _leak(device, notes)
    return Measurement(
        verdict.usage([whole]),
        {name: verdict.usage(visits) for name, visits in phases.items()},
        findings,
        [verdict.curve(whole)],
        notes.has_budget,
    )


def _failure(device: Recorded) -> list[Finding]:
    return [
        out_of_memory(
            device.trace,
            failure,
            f"on {device.device}",
            is_local=True,
            capacity=device.capacity,
            reserved=device.reserved(failure.position) if device.reserved else None,
            stream_lines=device.stream_lines,
        )
        for failure in device.trace.failures[-1:]
    ]


def _leak(device: Recorded, notes: Notes) -> list[Finding]:
    ends = [device.position_of(mark) for mark in notes.marked_steps or notes.optimizer_steps]
    if not ends and notes.visits:
        # A step ends with its last phase. An earlier one may rightly pile up, as micro-batches do.
        ends = [
            device.position_of(visit.stop) for visit in notes.visits if visit.name == notes.visits[-1].name
        ]
    severity: Severity = "error" if notes.marked_steps else "warning"
    leak = find_leak(device.trace, ends, f"on {device.device}", severity=severity, is_local=True)
    return [leak] if leak else []
