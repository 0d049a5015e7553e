"""Checks of one call's tensors that need no other rank."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from rankwise._torch.tensors.access import storage_of
from rankwise.sanitize.capture.calls import Call, show
from rankwise.sanitize.capture.outlet import Outlet
from rankwise.sanitize.capture.regions import Region, is_dense
from rankwise.sanitize.collectives import Collective, Payload, Who

__tracebackhide__ = True

_IN_PLACE_HINT = "in place, the smaller tensor must be exactly this rank's slot of the larger one."


class _Span(NamedTuple):
    storage: int
    region: Region
    position: int


def check_buffers(
    outlet: Outlet, call: Call, reads: Sequence[torch.Tensor], writes: Sequence[torch.Tensor]
) -> None:
    collective = call.collective
    if not collective.packs_inputs:
        _check_dense(outlet, call, reads)
    if collective.packs_outputs:
        _check_dense(outlet, call, [t for t in writes if not is_plainly_dense(t) and _repeats(t)])
    elif writes is not reads:
        _check_dense(outlet, call, writes)
    if collective.payload is Payload.ROWS and call.group and len(call.group.members) > 1:
        _check_rows_are_blocks(outlet, call, (*reads, *writes))
    if len(writes) > 1 and (pair := _overlap(_spans(writes))):
        message = f"outputs {pair[0]} and {pair[1]} of {call.name} share memory, so one overwrites the other"
        hint = "[tensor] * n is one tensor n times. Make each output by itself, in a list comprehension."
        outlet.stop_at(outlet.finding("aliased-output", message, hint, [(call.route, show(writes[pair[0]]))]))
    if reads and writes and writes is not reads and (hint := _input_overwritten(call, reads, writes)):
        message = f"the output of {call.name} overlaps its input, which is overwritten before it is sent"
        outlet.stop_at(outlet.finding("aliased-output", message, hint, [(call.route, show(writes[0]))]))


def is_plainly_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is not torch.strided or tensor.is_contiguous()


def _repeats(tensor: torch.Tensor) -> bool:
    return any(size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True))


def _check_dense(outlet: Outlet, call: Call, tensors: Sequence[torch.Tensor]) -> None:
    for tensor in tensors:
        if not is_plainly_dense(tensor) and not is_dense(tensor.shape, tensor.stride()):
            what = "whose elements share" if _repeats(tensor) else "with gaps in"
            message = f"{call.name} is given a tensor {what} memory"
            hint = (
                "backends move one block of memory, which here holds other values. "
                "Pass a .contiguous() copy, and copy_ it back if the call writes to it."
            )
            outlet.stop_at(outlet.finding("non-dense", message, hint, [(call.route, show(tensor))]))


def _check_rows_are_blocks(outlet: Outlet, call: Call, tensors: Sequence[torch.Tensor]) -> None:
    for tensor in tensors:
        if (
            not tensor.is_contiguous()
            and len(tensor) > 1
            and tensor.stride(0) != tensor.numel() // len(tensor)
        ):
            message = f"{call.name} splits its tensors by rows, but the rows of this one interleave in memory"
            hint = "each rank would get a block of memory that is not its rows. Pass a .contiguous() copy."
            outlet.stop_at(outlet.finding("layout-mismatch", message, hint, [(call.route, show(tensor))]))


def _spans(tensors: Sequence[torch.Tensor]) -> list[_Span]:
    return [
        _Span(id(storage), Region.of(tensor), position)
        for position, tensor in enumerate(tensors)
        if (storage := storage_of(tensor)) is not None
    ]


def _overlap(spans: list[_Span]) -> tuple[int, int] | None:
    reaching: list[_Span] = []
    for span in sorted(spans):
        reaching = [s for s in reaching if s.storage == span.storage and s.region.end > span.region.start]
        for earlier in reaching:
            if earlier.region.overlaps(span.region):
                return min(earlier.position, span.position), max(earlier.position, span.position)
        reaching.append(span)
    return None


def _input_overwritten(call: Call, reads: Sequence[torch.Tensor], writes: Sequence[torch.Tensor]) -> str:
    """A hint, if an output lies on an input in a way that the call does not allow."""
    group, collective = call.group, call.collective
    if group is None or len(group.members) == 1 or collective.packs_inputs or collective.packs_outputs:
        return ""
    if {id(storage_of(tensor)) for tensor in reads}.isdisjoint([id(storage_of(tensor)) for tensor in writes]):
        return ""
    for source in _spans(reads):
        for target in _spans(writes):
            if source.storage != target.storage or not source.region.overlaps(target.region):
                continue
            if collective.payload is Payload.ROWS:
                return "an all-to-all cannot run in place. Receive into torch.empty_like(input)."
            if not _is_own_slot(collective, source, target, group.place):
                return _IN_PLACE_HINT
    return ""


def _is_own_slot(collective: Collective, source: _Span, target: _Span, place: int) -> bool:
    if collective.payload is Payload.LIST:
        # Only the root of a gather receives, and it has a single input. A scatter is the other way round.
        is_own_input = collective.receivers is Who.ROOT or source.position == place
        is_own_output = collective.senders is Who.ROOT or target.position == place
        return source.region == target.region and is_own_input and is_own_output
    part, whole = sorted((source.region, target.region), key=lambda region: region.end - region.start)
    return source.position == target.position and part.start == whole.start + place * (part.end - part.start)
