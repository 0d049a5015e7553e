"""The last calls of each rank, for the report."""

from collections import deque
from collections.abc import Sequence

from rankwise.records.finding import locate
from rankwise.records.run import Timeline, TimelineCall
from rankwise.sanitize.matching.calls import Posted, tensors_of
from rankwise.sanitize.matching.open_calls import OpenCalls

_MOST_FOR_A_RANK = 24
_MOST_IN_ALL = 2048
_MOST_AWAITED = 16


class History:
    def __init__(self, size: int) -> None:
        length = max(2, min(_MOST_FOR_A_RANK, _MOST_IN_ALL // size))
        self.recent: list[deque[Posted]] = [deque(maxlen=length) for _ in range(size)]

    def timeline(self, open_calls: OpenCalls, at_fault: Sequence[Posted]) -> Timeline:
        marked = set(at_fault)
        calls = marked.union(*self.recent)
        ordered = sorted(calls, key=lambda call: (call.rank, call.event.id))
        return Timeline(tuple(_call(call, open_calls, call in marked) for call in ordered))


def _call(call: Posted, open_calls: OpenCalls, at_fault: bool) -> TimelineCall:
    event = call.event
    absent = open_calls.need(call).ranks if open_calls.find(call.rank, event.id) else ()
    locations = locate(event.origin.lines[0] if event.origin.lines else None, call.rank, tensors_of(call))
    return TimelineCall(
        rank=call.rank,
        op=event.op,
        group=call.group.label,
        start=event.time,
        end=None if absent or call.failed else call.matched_at,
        location=locations[0] if locations else None,
        at_fault=at_fault,
        waits_for=tuple(absent[:_MOST_AWAITED]),
    )
