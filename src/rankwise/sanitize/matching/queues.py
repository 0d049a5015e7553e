"""Deadlocks on the devices, which the hosts do not see: with NCCL a call returns once it is queued."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rankwise.sanitize.matching.calls import Fault, Posted, fault

_Key = tuple[int, int]
"""A rank and the id of one of its calls."""

_MOST_HELD = 100_000


@dataclass(slots=True, eq=False)
class _Held:
    """A collective that all members have called, but that is queued behind unfinished ones."""

    calls: Sequence[Posted]
    ahead: dict[_Key, Posted]


class DeviceQueues:
    """A collective finishes only after the one ahead of it on each member's stream. A cycle never does."""

    def __init__(self) -> None:
        self._held: dict[_Key, _Held] = {}
        self._behind: dict[_Key, list[_Held]] = {}

    def matched(self, calls: Sequence[Posted], unmatched: Sequence[Mapping[int, Posted]]) -> None:
        ahead = {
            (call.rank, after): call
            for call in calls
            if (after := call.event.after) is not None
            and (after in unmatched[call.rank] or (call.rank, after) in self._held)
        }
        if ahead and len(self._held) < _MOST_HELD:
            held = _Held(calls, ahead)
            self._held.update(dict.fromkeys(map(_key, calls), held))
            for key in ahead:
                self._behind.setdefault(key, []).append(held)
        elif self._behind:
            self._finish(calls)

    def deadlock(self) -> Fault | None:
        seen: set[_Held] = set()
        for start in self._held.values():
            path: dict[_Held, Posted] = {}
            held = start
            while held not in seen:
                seen.add(held)
                key = next((key for key in held.ahead if key in self._held), None)
                if key is None:
                    break
                path[held], held = held.ahead[key], self._held[key]
            if held in path:
                return self._fault(list(path.values())[list(path).index(held) :])
        return None

    def _finish(self, calls: Sequence[Posted]) -> None:
        finished = list(calls)
        while finished:
            key = _key(finished.pop())
            self._held.pop(key, None)
            for held in self._behind.pop(key, ()):
                del held.ahead[key]
                if not held.ahead:
                    finished += held.calls

    def _fault(self, queued: Sequence[Posted]) -> Fault:
        keys = [(call.rank, call.event.after or 0) for call in queued]
        first = [next(call for call in self._held[key].calls if _key(call) == key) for key in keys]
        return fault(
            "deadlock",
            "the ranks queue collectives of different groups in different orders, so none can start",
            "a stream runs its collectives one after the other. Use groups in one order on all ranks.",
            {*first, *queued},
            lambda call: f"{call.phrase()}{' is queued behind it' if call in queued else ''}",
        )


def _key(call: Posted) -> _Key:
    return call.rank, call.event.id
