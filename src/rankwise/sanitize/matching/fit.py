"""Checks calls that have met: the members of one collective, or a send and its receive."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from rankwise.records.comm import NO_RANK, CommEvent, TensorInfo
from rankwise.sanitize.collectives import Payload
from rankwise.sanitize.matching.calls import Fault, Posted, contrast, fault, list_tensors, tensors_of
from rankwise.sanitize.matching.tensors import Difference, difference, layout_name, strides_of

_HINTS = {
    Difference.DTYPE: "nothing is converted on the way, so one type's bytes are read as another. Cast first.",
    Difference.SHAPE: "both ends must have the same size. Pad to a common size, or exchange the sizes first.",
    Difference.LAYOUT: "the bytes travel in memory order, so the elements arrive shuffled. "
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
        has_equal_parts = first.inputs == first.outputs and len(first.inputs) == 1
        if has_equal_parts or not calls[0].collective.has_parts:
            return None
        return _compare_routes(calls)
    found = _compare_ops(calls) or _compare_roots(calls) or _compare_data(calls) or _compare_reductions(calls)
    if found is None:
        return None
    if len({call.event.origin.thread for call in calls}) > 1:
        return thread_race(calls)
    # The sizes of pickles mean nothing to the user, so name the functions that met.
    if len({call.event.origin.api for call in calls}) > 1 and any(call.event.pickled for call in calls):
        return _op_fault(calls)
    return found


def compare_threads(earlier: Sequence[Posted], later: Sequence[Posted]) -> Fault | None:
    """Two collectives in a row, which two ranks made from the same two threads in opposite orders."""
    before = {call.rank: call.event.origin.thread for call in earlier}
    orders = {(before.get(call.rank), call.event.origin.thread) for call in later}
    if any(first != second and (second, first) in orders for first, second in orders):
        return thread_race([*earlier, *later])
    return None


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
    ops = {call.collective.runs_as or call.event.op for call in calls}
    return _op_fault(calls) if len(ops) > 1 else None


def _op_fault(calls: Sequence[Posted]) -> Fault:
    named = len({call.name for call in calls}) > 1
    ops = contrast(calls, lambda call: call.name if named else call.event.op)
    message = f"different collectives meet on {calls[0].group.label}: {ops}"
    return fault(
        "op-mismatch", message, _OUT_OF_STEP, calls, lambda call: f"{call.event.op} {tensors_of(call)}"
    )


def _compare_roots(calls: Sequence[Posted]) -> Fault | None:
    if len({call.event.peer for call in calls}) == 1:
        return None
    hint = "every rank must name the same root. src and dst count in the whole world, not in the group."
    return _argument_fault(calls, "root", lambda call: f"root {call.event.peer}", hint)


def _compare_reductions(calls: Sequence[Posted]) -> Fault | None:
    if len({call.event.reduce_op for call in calls}) == 1:
        return None
    hint = "every rank must pass the same op. If they do, unrelated calls have met: check their order."
    return _argument_fault(calls, "reduce op", lambda call: call.event.reduce_op, hint)


def _argument_fault(calls: Sequence[Posted], what: str, say: Callable[[Posted], str], hint: str) -> Fault:
    message = f"the ranks disagree on the {what} of {calls[0].name}: {contrast(calls, say)}"
    return fault("argument-mismatch", message, hint, calls, lambda call: f"{tensors_of(call)} {say(call)}")


def _compare_data(calls: Sequence[Posted]) -> Fault | None:
    if not all(call.collective.has_parts for call in calls):
        return _compare_inputs(calls)
    found = _compare_routes(calls)
    if found and calls[0].collective.packs_outputs:
        # Uneven inputs are the plainer way to say it, where they are the cause.
        return _compare_inputs(calls) or found
    return found


def _compare_inputs(calls: Sequence[Posted]) -> Fault | None:
    """For collectives to which every member brings the same."""
    first = calls[0].event
    for inputs in dict.fromkeys(call.event.inputs for call in calls):
        if len(inputs) != len(first.inputs):
            return _inputs_fault(Difference.SHAPE, calls, lambda call: f"{len(call.event.inputs)} tensors")
        for index, pair in enumerate(zip(first.inputs, inputs, strict=True)):
            if what := difference(*pair, reduced=bool(first.reduce_op)):
                return _inputs_fault(what, calls, _show_input(what, index))
    return None


def _show_input(what: Difference, index: int) -> Callable[[Posted], str]:
    def show(call: Posted) -> str:
        tensors = call.event.inputs[index : index + 1]
        return _show(what, tensors[0]) if tensors else "nothing"

    return show


def _inputs_fault(what: Difference, calls: Sequence[Posted], say: Callable[[Posted], str]) -> Fault:
    message = f"the ranks give {calls[0].name} different {what.name.lower()}s: {contrast(calls, say)}"
    apart = len({(call.event.origin.lines[:1], call.event.origin.subject) for call in calls}) > 1
    hint = _HINTS[what]
    if apart and what is not Difference.LAYOUT and calls[0].event.peer == NO_RANK:
        hint = f"these look like unrelated calls: {_OUT_OF_STEP}"
    return fault(what.value, message, hint, calls, say)


def _compare_routes(calls: Sequence[Posted]) -> Fault | None:
    for route in _routes(calls):
        what = difference(route.sent, route.expected, reduced=bool(route.sender.event.reduce_op))
        if what is Difference.SHAPE and _splits_differ(route):
            return _splits_fault(route)
        if what:
            return _route_fault(what, route)
    return None


def _routes(calls: Sequence[Posted]) -> Iterator[_Route]:
    """Who sends what to whom. Ranks that say the same are asked once, which keeps this linear."""
    collective, root = calls[0].collective, calls[0].event.peer
    place = {rank: index for index, rank in enumerate(calls[0].group.members)}
    senders = [call for call in calls if collective.senders.includes(is_root=call.rank == root)]
    receivers = [call for call in calls if collective.receivers.includes(is_root=call.rank == root)]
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
    return route.sender.collective.payload is Payload.ROWS and uneven and same_rows


def _splits_fault(route: _Route) -> Fault:
    def rows(pieces: Sequence[TensorInfo]) -> list[int]:
        counts = [piece.shape[0] for piece in pieces]
        if len(counts) == 1:
            return counts * len(route.sender.group.members)
        return counts

    def splits(call: Posted) -> str:
        return f"input splits {rows(call.event.inputs)}, output splits {rows(call.event.outputs)}"

    return fault(
        "argument-mismatch",
        f"the splits of {route.sender.name} disagree: rank {route.sender.rank} sends "
        f"{route.sent.shape[0]} rows to rank {route.receiver.rank}, which expects {route.expected.shape[0]}",
        "a rank's output splits are what the others send to it. Exchange the counts first.",
        {route.sender, route.receiver},
        splits,
    )


def _route_fault(what: Difference, route: _Route) -> Fault:
    sender, sent, receiver, expected = route
    if what is Difference.LAYOUT:
        ends = f"a {layout_name(sent)} tensor", layout_name(expected)
    else:
        ends = str(sent), str(expected)
    within = "" if sender.is_transfer else f"in {sender.name}, "
    message = f"{within}rank {sender.rank} sends {ends[0]} and rank {receiver.rank} receives it as {ends[1]}"

    def note(call: Posted) -> str:
        if sender is receiver:
            return f"{list_tensors([sent])} into {_show(what, expected)}"
        return _show(what, sent if call is sender else expected)

    return fault(what.value, message, _HINTS[what], {sender, receiver}, note)


def _show(what: Difference, tensor: TensorInfo) -> str:
    return f"{tensor} strides {strides_of(tensor)}" if what is Difference.LAYOUT else str(tensor)
