"""Finds short-lived allocations that set the peak, and what removing them would save."""

from typing import NamedTuple

import numpy as np

from rankwise.memory.analysis.holdings import (
    holdings_of,
    lines_without_location,
    locations_of,
    module_of_largest,
    place_of,
)
from rankwise.memory.analysis.kind import Kind
from rankwise.memory.analysis.trace import NEVER, Numbers, Trace, highest
from rankwise.records.finding import Finding
from rankwise.records.memory import Holding
from rankwise.support.units import format_size

MIN_SAVING_BYTES = 2**18
MIN_SAVING_SHARE = 0.05

SUMMING_HINT = (
    "a tensor is used more than once, and each use sends back a gradient of its full size. Use it once: "
    "take all its pieces with one unbind(), split() or chunk(), or call backward on each piece's loss."
)
_HINT = "work in place, in chunks or in a fused operator, and del each intermediate as soon as it is used."


class Spike(NamedTuple):
    holdings: list[Holding]
    peak: int
    saving: int
    extra_gradient_bytes: int
    """The part of `holdings` that is sums of gradients, and gradients widened to be summed."""

    @property
    def sums_gradients(self) -> bool:
        return 2 * self.extra_gradient_bytes >= self.saving

    @property
    def advice(self) -> str:
        return SUMMING_HINT if self.sums_gradients else _HINT

    @property
    def summary(self) -> str:
        size = format_size(sum(holding.bytes for holding in self.holdings))
        cause = "from summing gradients in backward" if self.sums_gradients else "of short-lived allocations"
        return f"{size} {cause} set the peak of {format_size(self.peak)}"


def find_spike(trace: Trace, start: int, stop: int, baseline: int = 0) -> Spike | None:
    position = highest(trace.active, start, stop)
    is_sum = trace.rows_where([origin.is_gradient_sum for origin in trace.origins])
    gone = np.where(is_sum, _next_release(trace), trace.released)
    is_brief = (is_sum | (trace.kinds == Kind.TEMPORARIES)) & (trace.born > 0)
    at_peak = is_brief & (trace.born <= position) & (position < gone) & (position < trace.freed)
    # The same lines spike again in every step, so all their allocations go.
    removed = is_brief & np.isin(trace.origin, trace.origin[at_peak])
    without = trace.active - trace.level(trace.size[removed], trace.born[removed], gone[removed])
    peak = int(trace.active[position]) - baseline
    saving = peak - (int(without[start : stop + 1].max()) - baseline)
    if saving < max(MIN_SAVING_BYTES, MIN_SAVING_SHARE * peak):
        return None
    holdings = holdings_of(trace, at_peak, np.full_like(trace.size, Kind.TEMPORARIES))
    is_extra = trace.rows_where([origin.is_extra_gradient for origin in trace.origins])
    return Spike(holdings, peak, saving, int(trace.size[at_peak & is_extra].sum()))


def _next_release(trace: Trace) -> Numbers:
    """A sum may live long, but it is an extra copy only until the terms that it replaces are freed."""
    releases = np.append(np.sort(trace.released), NEVER)
    return releases[np.searchsorted(releases, trace.born, "right")]


def spike_finding(spike: Spike, where: str, *, is_local: bool) -> Finding:
    without = format_size(spike.peak - spike.saving)
    return Finding(
        code="memory-spike",
        severity="warning",
        message=f"{spike.summary} {where}; removing them would save {format_size(spike.saving)}, "
        f"for a peak of {without}",
        locations=locations_of(spike.holdings, is_local=is_local),
        details="\n".join(lines_without_location(spike.holdings)),
        hint=spike.advice,
        responsible=module_of_largest(spike.holdings),
    )


def spike_hint(spike: Spike) -> str:
    """For a finding whose cause is this spike."""
    named = next((holding for holding in spike.holdings if holding.path), None)
    at = f", at {place_of(named)}" if named else ""
    return (
        f"{spike.summary}{at}; removing them would save {format_size(spike.saving)}. {_capital(spike.advice)}"
    )


def _capital(text: str) -> str:
    return text[0].upper() + text[1:]
