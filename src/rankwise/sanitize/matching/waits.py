"""The wait-for graph: which stalled ranks can never go on."""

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


class WaitGraph:
    """A rank's report that it is stalled may be out of date, and the proof still holds.

    The first rank of a doomed set to go on would need a call from another of the set. That call would have
    been published before that other rank stalled, so it would be in the open_calls.
    """

    def __init__(self, open_calls: OpenCalls, stalls: Mapping[int, Sequence[Wait]]) -> None:
        self._size = open_calls.size
        self._open_calls = open_calls
        self._needs: dict[Posted, Need] = {}
        self.blocked: dict[int, list[Blocked]] = {}
        for rank, waits in stalls.items():
            threads = [blocked for wait in waits if (blocked := self._blocked(rank, wait))]
            if len(threads) == len(waits):
                self.blocked[rank] = threads

    def doomed(self, gone: Collection[int]) -> set[int]:
        """The ranks that stay blocked even if every rank that can still run makes every call asked of it."""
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
            call = self._open_calls.find(rank, call_id)
            if call is None or call.time_limited:
                continue
            # The members of one collective share one need, which keeps the graph linear in their number.
            first = call if call.event.op == "new_group" else self._open_calls.partners(call)[0]
            if first not in self._needs:
                self._needs[first] = self._open_calls.need(first)
            if self._needs[first].ranks:
                return Blocked(call, self._needs[first], wait.line)
        return None
