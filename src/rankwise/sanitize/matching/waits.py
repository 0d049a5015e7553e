"""The proof of a deadlock: which stalled ranks can never go on.

A rank is stalled when each of its threads waits for calls, and blocked when each waits for a call that some
other rank has yet to make, or for one that a device has queued behind such a call (see queues.py).

A rank that is not blocked may still do anything, so assume that it makes every call asked of it. That frees
some blocked ranks, of which the same is then assumed. The ranks that are left are doomed. Each needs a rank
that is doomed or gone, so following those needs leads to a cycle or to a rank that has left. No clock takes
part, and so a rank that is only slow is never in a proof.

A report of a stall may be out of date, and the proof still holds. The first doomed rank to go on would need
a call from another doomed rank. That one published all its calls before it stalled, and they were not enough.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from rankwise.records.comm import Wait
from rankwise.sanitize.matching.calls import Posted
from rankwise.sanitize.matching.meetings import Need
from rankwise.sanitize.matching.open_calls import OpenCalls
from rankwise.support.frames import Line


class Blocked(NamedTuple):
    """A thread that waits for a call whose partners have not all come."""

    call: Posted
    need: Need
    line: Line | None
    awaited: Posted
    """What the thread itself waits for: `call`, or one that `call` holds up on the devices."""
    is_connecting: bool = False
    """The ranks are needed to make the communicator of `call`."""


class WaitGraph:
    def __init__(self, open_calls: OpenCalls, stalls: Mapping[int, Sequence[Wait]]) -> None:
        self._size = open_calls.size
        self._open_calls = open_calls
        self._needs: dict[Posted, Need] = {}
        self._connection_needs: dict[Posted, Need] = {}
        self._causes: dict[Posted, Posted | None] = {}
        self.blocked: dict[int, list[Blocked]] = {}
        for rank, waits in stalls.items():
            threads = [blocked for wait in waits if (blocked := self._blocked(rank, wait))]
            if len(threads) == len(waits):
                self.blocked[rank] = threads

    def doomed(self, gone: Collection[int]) -> set[int]:
        """The ranks that stay blocked even if every rank that can still run makes every call asked of it."""
        # Threads that wait for one collective share a need, which is counted once, under its id.
        lacking: dict[int, int] = {}
        needed_by: defaultdict[int, list[int]] = defaultdict(list)
        frees: defaultdict[int, list[int]] = defaultdict(list)
        for rank, threads in self.blocked.items():
            for thread in threads:
                key, need = id(thread.need), thread.need
                frees[key].append(rank)
                if key not in lacking:
                    lacking[key] = 1 if need.any_one else len(need.ranks)
                    for absent in need.ranks:
                        needed_by[absent].append(key)
        doomed = set(self.blocked)
        running = [rank for rank in range(self._size) if rank not in doomed and rank not in gone]
        while running:
            for key in needed_by.pop(running.pop(), ()):
                lacking[key] -= 1
                if lacking[key] == 0:
                    freed = doomed.intersection(frees[key])
                    doomed -= freed
                    running += freed
        return doomed

    def cycle(self, doomed: Collection[int]) -> list[int]:
        """Ranks of which each waits for the next and the last for the first; empty if there are none."""
        path: dict[int, int] = {}
        rank = min(doomed, default=None)
        while rank is not None and rank not in path:
            path[rank] = len(path)
            needed = (absent for thread in self.blocked[rank] for absent in thread.need.ranks)
            rank = next((absent for absent in needed if absent in doomed), None)
        return [] if rank is None else list(path)[path[rank] :]

    def _blocked(self, rank: int, wait: Wait) -> Blocked | None:
        for call_id in wait.calls:
            call = self._open_calls.connections.find(rank, call_id)
            # A batch that has returned needs only its peers. On reused ranks, its communicator may be old.
            if call and (wait.connecting or not call.is_transfer):
                return Blocked(call, self._connection_need(call), wait.line, call, is_connecting=True)
            awaited, call = self._unanswered(rank, call_id)
            # A pair's communicator is made, but NCCL still holds the host until the transfer is answered.
            if wait.connecting and (call is None or call.event.communicator != "pair"):
                continue
            if awaited is None or call is None or awaited.time_limited or call.time_limited:
                continue
            if (need := self._need(call)).ranks:
                return Blocked(call, need, wait.line, awaited)
        return None

    def _unanswered(self, rank: int, call_id: int) -> tuple[Posted | None, Posted | None]:
        """A call that cannot finish yet, and the unanswered call that is the reason."""
        queues = self._open_calls.queues
        if queued := queues.find(rank, call_id):
            return queued, queues.cause(queued, self._causes)
        call = self._open_calls.find(rank, call_id)
        return call, call

    def _need(self, call: Posted) -> Need:
        """The members of one collective share one need, which keeps the graph linear in their number."""
        first = call if call.event.op == "new_group" else self._open_calls.partners(call)[0]
        if first not in self._needs:
            self._needs[first] = self._open_calls.need(first)
        return self._needs[first]

    def _connection_need(self, call: Posted) -> Need:
        first = self._open_calls.connections.first(call)
        if first not in self._connection_needs:
            self._connection_needs[first] = self._open_calls.connections.need(first)
        return self._connection_needs[first]
