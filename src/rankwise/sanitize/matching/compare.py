"""Checks calls that have met: the members of one collective, or a send and its receive."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from rankwise.records.comm import CommEvent, TensorInfo
from rankwise.sanitize.matching.calls import Fault, Posted, contrast, fault, list_tensors, tensors_of
from rankwise.sanitize.matching.tensors import difference, layout_name, strides_of

_ALL_GATHERS = {"all_gather", "all_gather_into_tensor"}
"""Backends run these two alike, so ranks may mix them."""
_ONE_FOR_EACH_MEMBER = {
    "all_gather",
    "gather",
    "scatter",
    "reduce_scatter",
    "all_to_all",
    "all_to_all_single",
}

_HINTS = {
    "dtype": "nothing is converted on the way, so one type's bytes are read as another. Cast first.",
    "shape": "both ends must have the same size. Pad to a common size, or exchange the sizes first.",
    "layout": "the bytes travel in memory order, so the elements arrive shuffled. "
    "Call .contiguous() on both ends.",
}
_OUT_OF_STEP = (
    "collectives are paired by their order in the group. Look for a call that only some ranks make, "
    "here or just before."
)


class _Route(NamedTuple):
    sender: Posted
    sent: TensorInfo
    receiver: Posted
    expected: TensorInfo


def compare_transfer(send: Posted, receive: Posted) -> Fault | None:
    route = _Route(send, send.event.inputs[0], receive, receive.event.outputs[0])
    what = difference(route.sent, route.expected)
    return _route_fault(what, route) if what else None


def compare_collective(calls: Sequence[Posted]) -> Fault | None:
    """`calls` may lack members that have not got there yet."""
    first = calls[0].event
    alike = _signature(first)
    if all(_signature(call.event) == alike for call in calls):
        if first.op not in _ONE_FOR_EACH_MEMBER or (first.inputs == first.outputs and len(first.inputs) == 1):
            return None
        return _compare_routes(calls)
    found = _compare_ops(calls) or _compare_roots(calls) or _compare_data(calls) or _compare_reductions(calls)
    if found is None:
        return None
    if len({call.event.origin.thread for call in calls}) > 1:
        return thread_race(calls)
    if len({call.name for call in calls}) > 1 and any("object" in call.name for call in calls):
        return _op_fault(calls)
    return found


def thread_race(calls: Sequence[Posted]) -> Fault:
    return fault(
        "thread-race",
        f"calls from different threads meet on {calls[0].group.label}",
        "threads run in another order on each rank. Give each thread its own group from dist.new_group().",
        calls,
        lambda call: call.name,
    )


def _signature(event: CommEvent) -> tuple[object, ...]:
    return event.op, event.peer, event.reduce_op, event.inputs, event.outputs


def _compare_ops(calls: Sequence[Posted]) -> Fault | None:
    ops = {call.event.op for call in calls}
    return _op_fault(calls) if len(ops) > 1 and ops != _ALL_GATHERS else None


def _op_fault(calls: Sequence[Posted]) -> Fault:
    named = len({call.name for call in calls}) > 1
    ops = contrast(calls, lambda call: call.name if named else call.event.op)
    message = f"different collectives meet on {calls[0].group.label}: {ops}"
    return fault(
        "op-mismatch", message, _OUT_OF_STEP, calls, lambda call: f"{call.event.op} {tensors_of(call)}"
    )


def _compare_roots(calls: Sequence[Posted]) -> Fault | None:
    hint = "every rank must name the same root. src and dst count in the whole world, not in the group."
    return _compare_argument(calls, "root", lambda call: f"root {call.event.peer}", hint)


def _compare_reductions(calls: Sequence[Posted]) -> Fault | None:
    hint = "every rank must pass the same op. If they do, unrelated calls have met: check their order."
    return _compare_argument(calls, "reduce op", lambda call: call.event.reduce_op, hint)


def _compare_argument(
    calls: Sequence[Posted], what: str, say: Callable[[Posted], str], hint: str
) -> Fault | None:
    if len(set(map(say, calls))) == 1:
        return None
    message = f"the ranks disagree on the {what} of {calls[0].name}: {contrast(calls, say)}"
    return fault("argument-mismatch", message, hint, calls, lambda call: f"{tensors_of(call)} {say(call)}")


def _compare_data(calls: Sequence[Posted]) -> Fault | None:
    ops = {call.event.op for call in calls}
    if not ops <= _ONE_FOR_EACH_MEMBER:
        return _compare_inputs(calls)
    found = _compare_routes(calls)
    # Uneven inputs are the plainer way to say it, where they are the cause.
    return (_compare_inputs(calls) or found) if found and ops == {"all_gather"} else found


def _compare_inputs(calls: Sequence[Posted]) -> Fault | None:
    """For collectives to which every member brings the same."""
    first = calls[0].event
    for inputs in dict.fromkeys(call.event.inputs for call in calls):
        if len(inputs) != len(first.inputs):
            return _inputs_fault("shape", calls, lambda call: f"{len(call.event.inputs)} tensors")
        for index, pair in enumerate(zip(first.inputs, inputs, strict=True)):
            if what := difference(*pair, reduced=bool(first.reduce_op)):
                return _inputs_fault(what, calls, _show_input(what, index))
    return None


def _show_input(what: str, index: int) -> Callable[[Posted], str]:
    def show(call: Posted) -> str:
        tensors = call.event.inputs[index : index + 1]
        return _show(what, tensors[0]) if tensors else "nothing"

    return show


def _inputs_fault(what: str, calls: Sequence[Posted], say: Callable[[Posted], str]) -> Fault:
    message = f"the ranks give {calls[0].name} different {what}s: {contrast(calls, say)}"
    apart = len({(call.event.origin.lines[:1], call.event.origin.subject) for call in calls}) > 1
    hint = _HINTS[what]
    if apart and what != "layout" and calls[0].event.peer < 0:
        hint = f"these look like unrelated calls: {_OUT_OF_STEP}"
    return fault(f"{what}-mismatch", message, hint, calls, say)


def _compare_routes(calls: Sequence[Posted]) -> Fault | None:
    for route in _routes(calls):
        what = difference(route.sent, route.expected, reduced=bool(route.sender.event.reduce_op))
        if what == "shape" and _splits_differ(route):
            return _splits_fault(route)
        if what:
            return _route_fault(what, route)
    return None


def _routes(calls: Sequence[Posted]) -> Iterator[_Route]:
    """Who sends what to whom. Ranks that say the same are asked once, which keeps this linear."""
    op, root = calls[0].event.op, calls[0].event.peer
    place = {rank: index for index, rank in enumerate(calls[0].group.members)}
    senders = [call for call in calls if op != "scatter" or call.rank == root]
    receivers = [call for call in calls if op != "gather" or call.rank == root]
    if all(len(call.event.outputs) == 1 for call in receivers):
        senders = list({call.event.inputs: call for call in senders}.values())
    if all(len(call.event.inputs) == 1 for call in senders):
        receivers = list({call.event.outputs: call for call in receivers}.values())
    for sender in senders:
        for receiver in receivers:
            sent = _piece(sender.event.inputs, place[receiver.rank])
            expected = _piece(receiver.event.outputs, place[sender.rank])
            if sent and expected:
                yield _Route(sender, sent, receiver, expected)


def _piece(tensors: Sequence[TensorInfo], index: int) -> TensorInfo | None:
    """None where a list is too short, which torch refuses by itself."""
    if len(tensors) == 1:
        return tensors[0]
    return tensors[index] if index < len(tensors) else None


def _splits_differ(route: _Route) -> bool:
    events = route.sender.event, route.receiver.event
    uneven = any(len(event.inputs) > 1 or len(event.outputs) > 1 for event in events)
    same_rows = math.prod(route.sent.shape[1:]) == math.prod(route.expected.shape[1:])
    return events[0].op == "all_to_all_single" and uneven and same_rows


def _splits_fault(route: _Route) -> Fault:
    def splits(call: Posted) -> str:
        count = len(call.group.members)
        sends, receives = (
            [piece.shape[0] for piece in pieces] * (count if len(pieces) == 1 else 1)
            for pieces in (call.event.inputs, call.event.outputs)
        )
        return f"input splits {sends}, output splits {receives}"

    return fault(
        "argument-mismatch",
        f"the splits of {route.sender.name} disagree: rank {route.sender.rank} sends "
        f"{route.sent.shape[0]} rows to rank {route.receiver.rank}, which expects {route.expected.shape[0]}",
        "a rank's output splits are what the others send to it. Exchange the counts first.",
        {route.sender, route.receiver},
        splits,
    )


def _route_fault(what: str, route: _Route) -> Fault:
    sender, sent, receiver, expected = route
    if what == "layout":
        ends = f"a {layout_name(sent)} tensor", layout_name(expected)
    else:
        ends = str(sent), str(expected)
    within = "" if sender.is_transfer else f"in {sender.name}, "
    message = f"{within}rank {sender.rank} sends {ends[0]} and rank {receiver.rank} receives it as {ends[1]}"

    def note(call: Posted) -> str:
        if sender is receiver:
            return f"{list_tensors([sent])} into {_show(what, expected)}"
        return _show(what, sent if call is sender else expected)

    return fault(f"{what}-mismatch", message, _HINTS[what], {sender, receiver}, note)


def _show(what: str, tensor: TensorInfo) -> str:
    return f"{tensor} strides {strides_of(tensor)}" if what == "layout" else str(tensor)
