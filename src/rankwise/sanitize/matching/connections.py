"""The making of communicators. A rank's first call on one blocks its host until all members have come."""

from collections.abc import Sequence

from rankwise.sanitize.matching.calls import Posted
from rankwise.sanitize.matching.meetings import Need

_Key = tuple[str, str, frozenset[int]]
"""A group, its backend, and for the communicator of a pair, the two ranks."""


class Connections:
    def __init__(self) -> None:
        self._arrivals: dict[_Key, dict[int, Posted]] = {}
        self._waiting: dict[tuple[int, int], Posted] = {}
        self._made: set[_Key] = set()

    def post(self, call: Posted) -> None:
        key = _key(call)
        if key in self._made:
            return
        arrivals = self._arrivals.setdefault(key, {})
        if arrivals.setdefault(call.rank, call) is call:
            self._waiting[call.rank, call.event.id] = call
        if len(arrivals) == len(_members(call)):
            self._made.add(key)
            for first in self._arrivals.pop(key).values():
                del self._waiting[first.rank, first.event.id]

    def find(self, rank: int, call_id: int) -> Posted | None:
        """None unless the call still waits for other members of its communicator."""
        return self._waiting.get((rank, call_id))

    def partners(self, call: Posted) -> Sequence[Posted]:
        return list(self._arrivals[_key(call)].values())

    def first(self, call: Posted) -> Posted:
        return next(iter(self._arrivals[_key(call)].values()))

    def need(self, call: Posted) -> Need:
        arrivals = self._arrivals[_key(call)]
        return Need([rank for rank in _members(call) if rank not in arrivals])


def _key(call: Posted) -> _Key:
    pair = _members(call) if call.event.communicator == "pair" else ()
    return call.event.group, call.event.backend, frozenset(pair)


def _members(call: Posted) -> Sequence[int]:
    if call.event.communicator == "pair":
        return sorted({call.rank, call.event.peer})
    return call.group.present
