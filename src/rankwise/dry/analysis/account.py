"""One rank's memory: its peak, what that is made of, and whether it fits."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec
import numpy as np

from rankwise.dry.allocator.caching import GRAIN, UNLIMITED
from rankwise.dry.allocator.reserve import Events, Reserve, reserve_for
from rankwise.dry.allocator.settings import AllocatorSettings
from rankwise.dry.analysis.allowance import estimate_allowance
from rankwise.dry.plan import DryRun
from rankwise.memory.analysis.explain import ADVICE, out_of_memory
from rankwise.memory.analysis.holdings import place_of
from rankwise.memory.analysis.origin import forward_operator
from rankwise.memory.analysis.replay import DeviceHistory
from rankwise.memory.analysis.spikes import find_spike
from rankwise.memory.analysis.trace import FailedAllocation, Numbers, Trace, highest
from rankwise.memory.live.listening import on_rank
from rankwise.memory.snapshots.analysis import timeline_of
from rankwise.memory.snapshots.sources import Sources
from rankwise.records.dry import MadeUpRead, RankAccount, Saving, Simulated
from rankwise.records.finding import Finding
from rankwise.records.memory import Fragmentation, Moment
from rankwise.support.frames import Line
from rankwise.support.units import format_size

NO_MODULE = "outside modules"

_PHASES = ("set-up", "forward", "backward", "optimizer")
_SET_UP, _FORWARD, _BACKWARD, _OPTIMIZER = range(4)
_LEAST_SAVED_SHARE = 0.02


@dataclass(frozen=True, kw_only=True)
class Observed:
    """Positions are those of `trace`, which has one for each of `events`."""

    rank: int
    device: str
    trace: Trace
    events: Events
    stream_lines: Sequence[Line]
    settings: AllocatorSettings
    steps: int
    has_idle_optimizer: bool
    communicators: int
    forward_starts: Sequence[int]
    module_changes: Sequence[tuple[int, str]]
    owners: dict[int, str]
    """For the rows that hold a module's parameters, their gradients or their optimizer's state."""
    reads: Sequence[MadeUpRead]
    notes: Sequence[str]


def account_for(observed: Observed, plan: DryRun) -> RankAccount:
    trace, settings = observed.trace, observed.settings
    allowance = estimate_allowance(observed.communicators)
    if plan.allowance is not None:
        allowance = {"as given": plan.allowance}
    room = max(plan.memory - sum(allowance.values()), 0)
    allowed = int(settings.fraction * plan.memory) if settings.fraction < 1 else UNLIMITED
    reserve = reserve_for(observed.events, settings, room, allowed)
    rounded = -(-trace.size // GRAIN) * GRAIN
    figures = Simulated(
        rank=observed.rank,
        peak_bytes=int(trace.level(rounded, trace.born, trace.freed).max()),
        peak_active_bytes=int(trace.level(rounded, trace.born, trace.released).max()),
        peak_reserved_bytes=reserve.peak,
        allowance_bytes=sum(allowance.values()),
        spare_bytes=min(plan.memory - sum(allowance.values()), allowed) - reserve.peak,
        fits=reserve.failure is None,
        steps=observed.steps,
    )
    failures = (
        [] if reserve.failure is None else [_failure(trace, reserve, reserve.failure, min(room, allowed))]
    )
    drawn = replace(trace, failures=failures)
    history = DeviceHistory(drawn, np.array(reserve.levels[: trace.end + 1]), Fragmentation())
    index = int(observed.device.partition(":")[2])
    timeline = timeline_of(history, f"rank {observed.rank}", index, Sources(trace.origins))
    savings = _savings(observed, timeline.device.peak, reserve)
    notes = list(observed.notes)
    if settings.backend != "native":
        notes.append(
            f"the allocator {settings.backend} is not modelled; the figures are those of torch's own"
        )
    if _trains_convolutions(trace):
        notes.append("the scratch memory of convolutions is not counted; on a GPU it can take gigabytes")
    findings = [_out_of_memory(observed, failure, figures, reserve, plan) for failure in failures]
    is_whole = plan.steps is None or not observed.has_idle_optimizer
    if not is_whole:
        findings.append(_never_stepped(observed.rank))
    return RankAccount(
        figures=figures,
        allocator=settings.name,
        retries=reserve.retries,
        allowance=allowance,
        phases=_phase_peaks(observed),
        modules=_by_module(observed),
        timeline=timeline,
        savings=savings,
        reads=tuple(observed.reads),
        notes=tuple(notes),
        findings=tuple(findings),
        is_whole=is_whole,
    )


def _trains_convolutions(trace: Trace) -> bool:
    nodes = {origin.backward.node for origin in trace.origins if origin.backward is not None}
    return "convolution" in map(forward_operator, nodes)


def _never_stepped(rank: int) -> Finding:
    return Finding(
        code="nothing-checked",
        message="the program made an optimizer and ended before its first step, so training was not sized",
        hint="its data may be too little for so many ranks, or it may have resumed a finished run.",
        ranks=(rank,),
    )


def _failure(trace: Trace, reserve: Reserve, position: int, room: int) -> FailedAllocation:
    row = int(np.flatnonzero(trace.born == position + 1)[0])
    free = max(room - reserve.reserved_at_failure, 0)
    return FailedAllocation(position, int(trace.size[row]), free, trace.origins[trace.origin[row]])


def _out_of_memory(
    observed: Observed, failure: FailedAllocation, figures: Simulated, reserve: Reserve, plan: DryRun
) -> Finding:
    finding = out_of_memory(
        observed.trace,
        failure,
        f"on {observed.device}",
        is_local=True,
        capacity=plan.memory,
        # With expandable segments, what is still cached is no use to any request.
        reserved=None if observed.settings.is_expandable else reserve.reserved_at_failure,
        stream_lines=observed.stream_lines,
    )
    lack = (
        f"the rank needs {format_size(-figures.spare_bytes)} more: it reserves {format_size(reserve.peak)} "
        f"at its peak, beside an allowance of {format_size(figures.allowance_bytes)}"
    )
    return on_rank(
        msgspec.structs.replace(finding, details=f"{finding.details}\n{lack}".strip()), observed.rank
    )


def _phase_peaks(observed: Observed) -> dict[str, int]:
    """The loss counts as forward, and all from the end of backward to the next forward as the optimizer's."""
    trace = observed.trace
    in_backward = trace.rows_where([origin.backward is not None for origin in trace.origins])
    backward_births = np.sort(trace.born[in_backward])
    last_forward = _latest(np.array(observed.forward_starts, np.int64), trace.born - 1)
    last_backward = _latest(backward_births, trace.born)
    phases = np.select(
        [in_backward, last_backward > last_forward, last_forward >= 0],
        [_BACKWARD, _OPTIMIZER, _FORWARD],
        _SET_UP,
    )
    if not observed.forward_starts:
        phases[~in_backward] = _FORWARD
    peaks = {}
    for number, name in enumerate(_PHASES):
        if (phases == number).any():
            peaks[name] = int(trace.active[trace.born[phases == number]].max())
    return peaks


def _latest(marks: Numbers, positions: Numbers) -> Numbers:
    """For each position, the last of the sorted marks that is not after it, or -1."""
    return np.append(-1, marks)[np.searchsorted(marks, positions, "right")]


def _by_module(observed: Observed) -> dict[str, int]:
    trace = observed.trace
    rows = np.flatnonzero(trace.active_at(highest(trace.allocated, 0, trace.end)))
    names = ["", *(name for _, name in observed.module_changes)]
    changes = np.searchsorted([position for position, _ in observed.module_changes], trace.born[rows])
    held: Counter[str] = Counter()
    for row, change in zip(rows.tolist(), changes.tolist(), strict=True):
        held[observed.owners.get(row) or names[change] or NO_MODULE] += int(trace.size[row])
    return dict(held.most_common())


def _savings(observed: Observed, peak: Moment, reserve: Reserve) -> tuple[Saving, ...]:
    savings = []
    for kind, advice in ADVICE.items():
        savings.append(Saving(peak.kinds.get(kind.label, 0), f"{kind.label}: {advice}"))
    if spike := find_spike(observed.trace, 0, observed.trace.end):
        at = f" at {place_of(spike.holdings[0])}" if spike.holdings else ""
        savings.append(Saving(spike.saving, f"the spike{at}: {spike.advice.removesuffix('.')}"))
    if not observed.settings.is_expandable:
        expandable = reserve_for(observed.events, replace(observed.settings, is_expandable=True), UNLIMITED)
        advice = "the allocator's cache: set PYTORCH_ALLOC_CONF=expandable_segments:True"
        savings.append(Saving(reserve.peak - expandable.peak, advice))
    worthwhile = [saving for saving in savings if saving.bytes > _LEAST_SAVED_SHARE * reserve.peak]
    return tuple(sorted(worthwhile, key=lambda saving: -saving.bytes))
