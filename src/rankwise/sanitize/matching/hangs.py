"""Findings for calls that can never finish."""

from collections.abc import Collection, Iterable, Sequence

from rankwise.records.finding import Location, locate, name_ranks
from rankwise.sanitize.matching import creation
from rankwise.sanitize.matching.calls import Fault, Posted, fault
from rankwise.sanitize.matching.open_calls import OpenCalls
from rankwise.sanitize.matching.waits import Blocked, WaitGraph

_LONGEST_CHAIN = 6
_FIRST_BATCH_HINT = (
    "a batch that is a group's first call blocks until every member has made one. "
    "Call barrier() on the group first, or pass device_id= to init_process_group."
)
_FIRST_CALL_HINT = (
    "the first call in a group, or between two ranks, makes a communicator. It blocks until all members "
    "have come, even if it is asynchronous. Make first calls in one order on all ranks, and put transfers "
    "that depend on each other in one batch_isend_irecv."
)
_CROSSING_HINT = (
    "a batch uses the group's communicator, and a single send or receive uses one for its pair of ranks. "
    "Use batch_isend_irecv on both ends or on neither."
)


def missing_rank(
    calls: Sequence[Posted],
    absent: Collection[int],
    last_calls: Iterable[Posted],
    waits: Iterable[Blocked],
    *,
    is_connecting: bool,
) -> Fault:
    call = calls[0]
    code, hint = "missing-rank", _missing_hint(call)
    if call.event.op == "new_group":
        code, hint = "group-mismatch", creation.HINT
    elif is_connecting:
        hint = _FIRST_BATCH_HINT
    left = [
        at
        for last in last_calls
        for line in last.event.origin.lines[:1]
        for at in locate(line, last.rank, f"its last call: {last.name}")
    ]
    what = f"first batch on {call.group.label}" if is_connecting else call.phrase()
    message = (
        f"{name_ranks(absent)} finished without joining the {what} "
        f"that {name_ranks(other.rank for other in calls)} started"
    )
    also = [*_wait_lines(waits), *left]
    return fault(
        code, message, hint, calls, lambda _: f"waits for {name_ranks(absent)}", also=also, other_ranks=absent
    )


def _missing_hint(call: Posted) -> str:
    if call.is_transfer:
        return "each send needs one receive with the same peer, group and tag."
    return (
        "every member of the group must make this call. Look for a condition on the rank, an early return, "
        "or a loop that runs more often on some ranks."
    )


def crossed_transfer(one: Posted, other: Posted, waits: Iterable[Blocked]) -> Fault:
    batched, single = (one, other) if one.event.communicator == "group" else (other, one)
    message = (
        f"rank {batched.rank}'s {batched.event.op} is in a batch and rank {single.rank}'s {single.event.op} "
        "is not, so they never meet"
    )
    return fault("deadlock", message, _CROSSING_HINT, (one, other), Posted.phrase, also=_wait_lines(waits))


def queue_cycle(steps: Sequence[tuple[Posted, Posted]]) -> Fault:
    """Each step is a call, and the one that it is queued behind."""
    behind = {call for call, _ in steps}
    calls = behind | {ahead for _, ahead in steps}
    if not any(call.is_transfer for call in calls):
        message = "the ranks queue collectives of different groups in different orders, so none can start"
        hint = "a stream runs its collectives one after the other. Use groups in one order on all ranks."
    else:
        message = "each rank's call is queued behind one that waits for another rank's, so none can start"
        hint = (
            "the calls of one stream or communicator run one after the other, even if they are asynchronous, "
            "and a send ends only once it is received. Let one side send first while the other receives "
            "first, or use batch_isend_irecv."
        )

    def note(call: Posted) -> str:
        return f"{call.phrase()} is queued behind it" if call in behind else call.phrase()

    return fault("deadlock", message, hint, calls, note)


def deadlock(graph: WaitGraph, doomed: Collection[int], cycle: Sequence[int], open_calls: OpenCalls) -> Fault:
    threads = [thread for rank in sorted(doomed) for thread in graph.blocked[rank]]
    core = [thread for rank in cycle for thread in graph.blocked[rank]]
    for thread in core:
        if crossing := open_calls.crossing(thread.call):
            return crossed_transfer(thread.call, crossing, core)
    notes = _notes(threads)
    code, hint = "deadlock", _deadlock_hint([thread.call for thread in core])
    if any(thread.call.event.op == "new_group" for thread in core):
        code, hint = "group-mismatch", creation.HINT
    elif all(thread.is_connecting for thread in core):
        hint = _FIRST_CALL_HINT
    return fault(
        code, _chain(_by_way_of(graph, cycle)), hint, notes, notes.__getitem__, also=_wait_lines(threads)
    )


def _notes(threads: Sequence[Blocked]) -> dict[Posted, str]:
    named_needs: dict[int, str] = {}
    notes = {}
    for thread in threads:
        call, need = thread.call, thread.need
        if id(need) not in named_needs:
            named_needs[id(need)] = f"{'any of ' if need.any_one else ''}{name_ranks(need.ranks)}"
        notes[call] = f"{call.phrase()} waits for {named_needs[id(need)]}"
        if thread.is_connecting:
            notes[call] += " to make its communicator"
    for thread in threads:
        holder = f"rank {thread.call.rank}'s {thread.call.name}"
        notes.setdefault(thread.awaited, f"{thread.awaited.phrase()} is queued behind {holder}")
    return notes


def _by_way_of(graph: WaitGraph, cycle: Sequence[int]) -> list[int]:
    """The cycle, with the ranks on whose devices its members' calls are held up."""
    ranks = []
    for rank in cycle:
        ranks.append(rank)
        holder = graph.blocked[rank][0].call.rank
        if holder not in cycle and holder not in ranks:
            ranks.append(holder)
    return ranks


def _chain(cycle: Sequence[int]) -> str:
    if len(cycle) == 1:
        return f"rank {cycle[0]} waits for itself"
    if len(cycle) > _LONGEST_CHAIN:
        return f"{name_ranks(cycle)} wait for each other in a cycle"
    return f"rank {cycle[0]} waits for " + ", which waits for ".join(
        f"rank {r}" for r in (*cycle[1:], cycle[0])
    )


def _deadlock_hint(calls: Sequence[Posted]) -> str:
    events = [call.event for call in calls]
    ops = {event.op for event in events}
    groups = {event.group for event in events}
    if ops == {"send"}:
        return (
            "a send returns only once it is received. Let one side receive first, or use batch_isend_irecv."
        )
    if ops == {"recv"}:
        return "every rank receives before it sends. Let one side send first, or use batch_isend_irecv."
    has_transfers = any(call.is_transfer for call in calls)
    if len(groups) == 1 and "barrier" in ops and not has_transfers:
        return "a barrier meets only a barrier. Look for a call that only some ranks make just before it."
    if len(groups) == 1 and len({event.backend for event in events}) > 1:
        return "the tensors are on different kinds of device, so the calls went to different backends."
    if ops == {"send", "recv"}:
        return "a send meets only a receive with the same group and tag that names its sender."
    if has_transfers:
        return "finish the sends and receives before the collective on every rank, or after it on every rank."
    return (
        "the ranks wait in different groups. Pass the same group, and use groups in one order on all ranks."
    )


def _wait_lines(threads: Iterable[Blocked]) -> list[Location]:
    """Where the host waits, if that is not in the call itself."""
    locations: list[Location] = []
    for thread in threads:
        if thread.line not in thread.awaited.event.origin.lines:
            locations += locate(thread.line, thread.awaited.rank, "blocked here")
    return locations
