"""Findings for calls that can never finish."""

from collections.abc import Collection, Iterable, Sequence

from rankwise.records.finding import Location, locate, name_ranks
from rankwise.sanitize.matching import creation
from rankwise.sanitize.matching.calls import Fault, Posted, fault
from rankwise.sanitize.matching.waits import Blocked, WaitGraph

_LONGEST_CHAIN = 6


def missing_rank(
    calls: Sequence[Posted], absent: Collection[int], last_calls: Iterable[Posted], waits: Iterable[Blocked]
) -> Fault:
    call = calls[0]
    code, hint = "missing-rank", _missing_hint(call)
    if call.event.op == "new_group":
        code, hint = "group-mismatch", creation.HINT
    left = [
        at
        for last in last_calls
        for line in last.event.origin.lines[:1]
        for at in locate(line, last.rank, f"its last call: {last.name}")
    ]
    message = (
        f"{name_ranks(absent)} finished without joining the {call.phrase()} "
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


def deadlock(graph: WaitGraph, doomed: Collection[int], cycle: Sequence[int]) -> Fault:
    threads = {thread.call: thread for rank in sorted(doomed) for thread in graph.blocked[rank]}
    core = [thread.call for rank in cycle for thread in graph.blocked[rank]]
    notes: dict[int, str] = {}

    def note(call: Posted) -> str:
        need = threads[call].need
        if id(need) not in notes:
            notes[id(need)] = f"{'any of ' if need.any_one else ''}{name_ranks(need.ranks)}"
        return f"{call.phrase()} waits for {notes[id(need)]}"

    code = "group-mismatch" if any(call.event.op == "new_group" for call in core) else "deadlock"
    hint = creation.HINT if code == "group-mismatch" else _deadlock_hint(core)
    return fault(code, _chain(cycle), hint, threads, note, also=_wait_lines(threads.values()))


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
    if len(groups) == 1 and len({event.backend for event in events}) > 1:
        return "the tensors are on different kinds of device, so the calls went to different backends."
    if ops == {"send", "recv"}:
        return "a send meets only a receive with the same group and tag that names its sender."
    if any(call.is_transfer for call in calls):
        return "finish the sends and receives before the collective on every rank, or after it on every rank."
    return (
        "the ranks wait in different groups. Pass the same group, and use groups in one order on all ranks."
    )


def _wait_lines(threads: Iterable[Blocked]) -> list[Location]:
    """Where an asynchronous call is waited for."""
    return [
        at
        for call, _, line in threads
        if line not in call.event.origin.lines
        for at in locate(line, call.rank, "blocked here")
    ]
