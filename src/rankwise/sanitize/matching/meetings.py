"""Where calls wait for their partners. A call is forgotten as soon as it has met them all."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rankwise.records.comm import NO_RANK
from rankwise.sanitize.matching.calls import Group, Posted


class Need(NamedTuple):
    """The ranks that have yet to make their part of a call."""

    ranks: Sequence[int]
    any_one: bool = False


class Channel:
    """The collectives of one backend of one group: each member's nth call meets the others' nth."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self._counts: dict[int, int] = {}
        self._open: dict[int, list[Posted]] = {}
        self._places: dict[Posted, int] = {}
        self._finished = 0

    def post(self, call: Posted) -> Sequence[Posted]:
        """All calls of the collective, if this one completes it."""
        place = self._counts.get(call.rank, 0)
        self._counts[call.rank] = place + 1
        calls = self._open.setdefault(place, [])
        calls.append(call)
        self._places[call] = place
        if len(calls) < len(self.group.present):
            return ()
        del self._open[place]
        self._finished += 1
        for member in calls:
            del self._places[member]
        return calls

    def oldest(self) -> Sequence[Posted]:
        return self._open.get(self._finished, ())

    def unmatched(self) -> Iterator[Sequence[Posted]]:
        return iter(self._open.values())

    def partners(self, call: Posted) -> Sequence[Posted]:
        """The calls that have arrived at the same collective, the first of them first."""
        return self._open[self._places[call]]

    def need(self, call: Posted) -> Need:
        place = self._places[call]
        return Need([rank for rank in self.group.present if self._counts.get(rank, 0) <= place])


class Mailbox:
    """The transfers to one rank with one tag: each sender's nth send meets the nth receive from it."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self._sends: dict[int, deque[Posted]] = {}
        self._receives: dict[int, deque[Posted]] = {}
        # A receive from any source, and all after it, cannot be paired until its source is known.
        self._held: deque[Posted] = deque()
        self._sources: dict[Posted, int] = {}

    def __bool__(self) -> bool:
        return bool(self._sends or self._receives or self._held)

    def post(self, call: Posted) -> Iterator[tuple[Posted, Posted]]:
        """The sends and receives that meet as a result."""
        if call.event.op == "recv":
            self._held.append(call)
            yield from self._release()
        elif receive := _take(self._receives, call.rank):
            self._sources.pop(receive, None)
            yield call, receive
        else:
            self._sends.setdefault(call.rank, deque()).append(call)

    def resolve(self, receive: Posted, source: int) -> Iterator[tuple[Posted, Posted]]:
        self._sources[receive] = source
        return self._release()

    def unmatched(self) -> Iterator[Posted]:
        for queue in (*self._sends.values(), *self._receives.values(), self._held):
            yield from queue

    def candidates(self) -> list[tuple[Posted, Posted]]:
        """The pairs that the oldest receive from any source might form."""
        return [(sends[0], self._held[0]) for sends in self._sends.values()] if self._held else []

    def need(self, call: Posted) -> Need:
        if self._held and self._sends:
            return Need(())
        if call.event.peer == NO_RANK and call not in self._sources:
            return Need([rank for rank in self.group.members if rank != call.rank], any_one=True)
        # A receive whose source is known has finished; its send has only not been heard of yet.
        return Need(() if call.event.peer == NO_RANK else (call.event.peer,))

    def _release(self) -> Iterator[tuple[Posted, Posted]]:
        while self._held:
            receive = self._held[0]
            source = self._sources.get(receive, receive.event.peer)
            if source == NO_RANK:
                return
            self._held.popleft()
            if send := _take(self._sends, source):
                self._sources.pop(receive, None)
                yield send, receive
            else:
                self._receives.setdefault(source, deque()).append(receive)


def _take(queues: dict[int, deque[Posted]], rank: int) -> Posted | None:
    queue = queues.get(rank)
    if queue is None:
        return None
    call = queue.popleft()
    if not queue:
        del queues[rank]
    return call
