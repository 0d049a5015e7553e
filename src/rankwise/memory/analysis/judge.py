"""Judges one device's trace against the budgets of a tracked block and its phases."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from rankwise.memory.analysis.budget import Budget, Term, Waste
from rankwise.memory.analysis.explain import explain_moment
from rankwise.memory.analysis.holdings import columns, holdings_of, kinds_line, located
from rankwise.memory.analysis.spikes import Spike, find_spike, spike_finding
from rankwise.memory.analysis.trace import Trace, highest, thin
from rankwise.memory.analysis.usage import Usage
from rankwise.records.finding import Finding
from rankwise.records.run import MemoryCurve
from rankwise.support.frames import Line
from rankwise.support.units import format_size

SLACK_FACTOR = 100
_SLACK_FLOOR = 2**20
_CURVE_SLICES = 150


class Span(NamedTuple):
    """The whole block, whose name is empty, or one visit to a phase."""

    name: str
    start: int
    stop: int
    budget: Budget | None
    line: Line | None
    is_later: bool = False
    """The optimizer had stepped before it began."""

    @property
    def terms(self) -> list[Term]:
        return (
            [term for term in self.budget.terms if self.is_later or not term.is_later] if self.budget else []
        )

    @property
    def limit(self) -> int:
        return sum(term.bytes for term in self.terms)

    @property
    def ceiling(self) -> int:
        return self.limit + (self.budget.tolerance if self.budget else 0)

    @property
    def waste(self) -> Waste | None:
        return self.budget.waste if self.budget else None

    @property
    def bytes_by_kind(self) -> Counter[str]:
        return sum(
            (Counter({term.kind.label: term.bytes}) for term in self.terms if term.kind is not None),
            Counter(),
        )

    @property
    def is_computed(self) -> bool:
        return self.budget is not None and self.budget.is_computed

    @property
    def is_at_end(self) -> bool:
        return self.budget is not None and self.budget.at_end


class BudgetJudge:
    def __init__(self, device: str, trace: Trace, capacity: int | None, stream_lines: Sequence[Line]) -> None:
        self._device, self._trace, self._capacity, self._stream_lines = device, trace, capacity, stream_lines
        self._baseline = int(trace.allocated[0])

    def usage(self, visits: Sequence[Span]) -> Usage:
        trace = self._trace
        top = max((highest(trace.active, span.start, span.stop) for span in visits), key=trace.active.item)
        peak = max(int(trace.allocated[span.start : span.stop + 1].max()) for span in visits)
        rows = trace.active_at(top) & (trace.born > 0)
        return Usage(
            device=self._device,
            peak_bytes=peak - self._baseline,
            peak_active_bytes=int(trace.active[top]) - self._baseline,
            final_bytes=int(trace.allocated[visits[-1].stop]) - self._baseline,
            final_active_bytes=int(trace.active[visits[-1].stop]) - self._baseline,
            holdings=tuple(holdings_of(trace, rows, trace.kinds_at(top))),
        )

    def curve(self, whole: Span) -> MemoryCurve:
        trace, base = self._trace, self._baseline
        points = tuple(
            (
                int(trace.times[at] - trace.times[0]) / 1e9,
                trace.allocated.item(at) - base,
                trace.drawn_active.item(at) - base,
            )
            for at in thin((trace.allocated, trace.drawn_active), 0, trace.end, _CURVE_SLICES)
        )
        budget = whole.limit if whole.budget else None
        peak = int(trace.active.max()) - base
        return MemoryCurve(device=self._device, points=points, peak_bytes=peak, budget_bytes=budget)

    def check(self, visits: Sequence[Span]) -> list[Finding]:
        """For the worst visit of those that have a budget."""
        bounded = [span for span in visits if span.budget is not None]
        if not bounded:
            return []
        worst = max(bounded, key=lambda span: (self._is_error(span), self._used(span) - span.limit))
        if self._used(worst) > worst.ceiling:
            return self._over_budget(worst, f" in visit {visits.index(worst) + 1}" if len(visits) > 1 else "")
        return self._slack(worst)

    def spike(self, span: Span) -> list[Finding]:
        return self._spike_findings(find_spike(self._trace, span.start, span.stop, self._baseline), span)

    def _spike_findings(self, spike: Spike | None, span: Span) -> list[Finding]:
        where = f"on {self._device}" + (f" in phase {span.name!r}" if span.name else "")
        return [spike_finding(spike, where, is_local=True)] if spike else []

    def _position(self, span: Span) -> int:
        return span.stop if span.is_at_end else highest(self._trace.active, span.start, span.stop)

    def _used(self, span: Span) -> int:
        return int(self._trace.active[self._position(span)]) - self._baseline

    def _is_error(self, span: Span) -> bool:
        """Whether it is over by more than the known waste that is really there."""
        over = self._used(span) - span.ceiling
        if over <= 0 or span.waste is None:
            return over > 0
        trace, position, kind = self._trace, self._position(span), span.waste.kind
        rows = trace.active_at(position) & (trace.born > 0) & (trace.kinds_at(position) == kind)
        return over > min(span.waste.bytes, int(trace.size[rows].sum()) - span.bytes_by_kind[kind.label])

    def _over_budget(self, span: Span, visit: str) -> list[Finding]:
        trace, position, used = self._trace, self._position(span), self._used(span)
        spike = None if span.is_at_end else find_spike(trace, span.start, span.stop, self._baseline)
        explanation = explain_moment(
            trace,
            position,
            trace.active_at(position) & (trace.born > 0),
            excess=used - span.limit,
            is_local=True,
            spike=spike,
            stream_lines=self._stream_lines,
            expected=span.bytes_by_kind,
        )
        lines = explanation.lines
        if returned := sum(explanation.kinds.values()) - used:
            lines.append(f"less {format_size(returned)} that was allocated before tracking and freed since")
        kinds = explanation.kinds
        lines += _term_by_term(span.terms, kinds) if span.is_computed else [kinds_line(kinds)]
        measure = (
            f"{format_size(used)} is still active" if span.is_at_end else f"the peak is {format_size(used)}"
        )
        phase = f" {'after' if span.is_at_end else 'in'} phase {span.name!r}{visit}" if span.name else ""
        waste = None if self._is_error(span) else span.waste
        finding = Finding(
            code="over-budget",
            severity="warning" if waste else "error",
            message=f"the budget on {self._device}{phase} is {format_size(span.limit)} and {measure}, "
            f"{format_size(used - span.limit)} over",
            locations=explanation.locations,
            details="\n".join(lines),
            hint=waste.cause if waste else explanation.hint,
            responsible=explanation.responsible,
        )
        return [finding, *self._spike_findings(spike, span)]

    def _slack(self, span: Span) -> list[Finding]:
        used = max(self._used(span), 0)
        if self._capacity and span.limit >= self._capacity:
            why = f"the device has only {format_size(self._capacity)}, and the peak is {format_size(used)}"
        elif not self._trace.born.any() and span.limit > 0:
            why = f"no tensor was allocated on {self._device}"
        elif span.limit >= max(SLACK_FACTOR * used, _SLACK_FLOOR) and not span.is_computed:
            why = f"the peak on {self._device} is only {format_size(used)}"
        else:
            return []
        phase = f" for phase {span.name!r}" if span.name else ""
        finding = Finding(
            code="slack-budget",
            severity="warning",
            message=f"the budget of {format_size(span.limit)}{phase} cannot fail: {why}",
            locations=located(span.line, "", is_local=True),
            hint="check its unit and the device that it measures, and set it a little above the peak.",
        )
        return [finding]


def _term_by_term(terms: Sequence[Term], kinds: dict[str, int]) -> list[str]:
    expected: defaultdict[str, list[Term]] = defaultdict(list)
    for term in terms:
        expected["slack" if term.kind is None else term.kind.label].append(term)
    rows = [("term", "expected", "actual", "over", "")]
    for name in sorted({**expected, **kinds}, key=lambda name: name == "slack"):
        bound, actual = sum(term.bytes for term in expected[name]), kinds.get(name, 0)
        if not bound and actual * 200 < sum(kinds.values()):
            continue
        over = format_size(actual - bound) if actual > bound else ""
        formula = " + ".join(term.formula for term in expected[name])
        rows.append((name, format_size(bound), "" if name == "slack" else format_size(actual), over, formula))
    return columns(rows, [1, 2, 3])
