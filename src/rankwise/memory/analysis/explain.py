"""The explanation that comes with every `over-budget` and `out-of-memory`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rankwise.memory.analysis import holdings as table
from rankwise.memory.analysis.kind import Kind
from rankwise.memory.analysis.purposes import Purpose
from rankwise.memory.analysis.spikes import SUMMING_HINT, Spike, spike_hint
from rankwise.memory.analysis.trace import FailedAllocation, Mask, Trace
from rankwise.records.finding import Finding, Location, short_path
from rankwise.support.frames import Line
from rankwise.support.units import format_size

ADVICE = {
    Kind.ACTIVATIONS: "use a smaller batch, checkpointing, or torch.no_grad() if no backward follows",
    Kind.PARAMETERS: "shard them further, reshard after forward, or use a narrower dtype",
    Kind.GRADIENTS: "shard them, step the optimizer in backward, or call zero_grad() sooner",
    Kind.OPTIMIZER: "shard or offload it, or use an optimizer with less state",
    Kind.COMMUNICATION: "communicate in smaller pieces, or prefetch less",
    Kind.TEMPORARIES: "work in place or in chunks",
    Kind.OTHER: "make them smaller, or del them sooner",
}
_PIPELINE_HINT = (
    "the last stage keeps the output of every microbatch, to return them all from step(). "
    "If only the loss is wanted, pass return_outputs=False."
)


class Explanation(NamedTuple):
    kinds: dict[str, int]
    locations: tuple[Location, ...]
    lines: list[str]
    hint: str
    responsible: str
    """The installed module that holds the most, if one does."""


def explain_moment(
    trace: Trace,
    position: int,
    rows: Mask,
    *,
    excess: int,
    is_local: bool,
    spike: Spike | None = None,
    stream_lines: Sequence[Line] = (),
    expected: Mapping[str, int] | None = None,
) -> Explanation:
    """Of these rows, with the likeliest cause of `excess` bytes.

    `stream_lines` called `record_stream`, and `expected` is what a computed budget allows each kind.
    """
    holdings = table.holdings_of(trace, rows, trace.kinds_at(position))
    kinds = table.bytes_by_kind(holdings)
    locations = table.locations_of(holdings, is_local=is_local)
    lines = table.lines_without_location(holdings)
    held = rows & (trace.freed <= position)
    if held.any() and 2 * kinds[Kind.HELD.label] >= excess:
        locations += _stream_locations(trace, held, stream_lines, is_local=is_local)
        hint = _stream_hint(trace, held, stream_lines)
    elif 2 * int(trace.size[rows & trace.is_for(Purpose.PIPELINE_OUTPUTS)].sum()) > sum(kinds.values()):
        hint = _PIPELINE_HINT
    elif spike is not None and 2 * spike.saving >= excess:
        hint = spike_hint(spike)
    else:
        hint = _largest_kind_hint(kinds, expected or {})
    return Explanation(kinds, locations, lines, hint, table.module_of_largest(holdings))


def _stream_locations(
    trace: Trace, held: Mask, stream_lines: Sequence[Line], *, is_local: bool
) -> tuple[Location, ...]:
    freers = (trace.freed_by.get(row) for row in np.flatnonzero(held).tolist())
    freeing_lines = dict.fromkeys(origin.line for origin in freers if origin and origin.line)
    notes = [(line, "calls record_stream") for line in stream_lines[:3]]
    notes += [(line, "frees tensors that a stream still holds") for line in list(freeing_lines)[:3]]
    return tuple(at for line, note in notes for at in table.located(line, note, is_local=is_local))


def _stream_hint(trace: Trace, held: Mask, stream_lines: Sequence[Line]) -> str:
    were = Kind(int(np.bincount(trace.kinds[held], weights=trace.size[held]).argmax()))
    what = "tensors" if were is Kind.OTHER else were.label
    at = f" at {short_path(stream_lines[0][0])}:{stream_lines[0][1]}" if len(stream_lines) == 1 else ""
    return (
        f"{format_size(int(trace.size[held].sum()))} of {what} was freed, but record_stream{at} keeps it "
        "active until the other stream has caught up. Synchronize and empty_cache() before measuring, or "
        "drop record_stream and keep each tensor alive until its own stream has waited for the other."
    )


def _largest_kind_hint(kinds: Mapping[str, int], expected: Mapping[str, int]) -> str:
    for label in sorted(kinds, key=lambda label: expected.get(label, 0) - kinds[label]):
        for kind, advice in ADVICE.items():
            if kind.label == label:
                return f"the largest {'excess' if expected else 'share'} is {label}: {advice}."
    return ""


def out_of_memory(
    trace: Trace,
    failure: FailedAllocation,
    where: str,
    *,
    is_local: bool,
    capacity: int | None = None,
    reserved: int | None = None,
    stream_lines: Sequence[Line] = (),
) -> Finding:
    active = int(trace.active[failure.position])
    cached = 0 if reserved is None else reserved - active
    lacking = failure.size - (failure.device_free or 0)
    rows = trace.active_at(failure.position)
    explanation = explain_moment(
        trace, failure.position, rows, excess=lacking, is_local=is_local, stream_lines=stream_lines
    )
    origin = failure.origin
    request = f"asks for {format_size(failure.size)}" + (f" ({origin.what})" if origin.what else "")
    asking = table.located(origin.route, request, is_local=is_local)
    lines = [*explanation.lines, table.kinds_line(explanation.kinds)] if explanation.kinds else []
    if origin.what and not asking:
        lines.insert(0, f"the request came from {origin.what}")
    limit = f" of {format_size(capacity)}" if capacity else ""
    free = "" if failure.device_free is None else f", {format_size(failure.device_free)} free"
    spare = f" and {format_size(cached)} cached" if cached >= 2**20 else ""
    return Finding(
        code="out-of-memory",
        message=f"cannot allocate {format_size(failure.size)} {where}, "
        f"with {format_size(active)}{limit} in use{free}{spare}",
        locations=asking + explanation.locations,
        details="\n".join(lines),
        hint=_failure_hint(failure, active, cached, capacity) or explanation.hint,
        responsible=explanation.responsible,
    )


def _failure_hint(failure: FailedAllocation, active: int, cached: int, capacity: int | None) -> str:
    if capacity and failure.size > capacity:
        return "the request alone is larger than the device. Check its shape, or work in chunks."
    if cached >= max(failure.size, 2**20):
        return (
            "the allocator has enough memory cached, but in pieces that are too small: fragmentation. "
            "Try PYTORCH_ALLOC_CONF=expandable_segments:True."
        )
    if failure.origin.is_extra_gradient:
        return f"this is a spike from summing gradients in backward: {SUMMING_HINT}"
    if failure.size > active:
        return "the request is larger than all that is alive. Check its shape, or work in chunks."
    return ""
