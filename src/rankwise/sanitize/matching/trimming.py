"""Keeps ranks in step when their logs have lost their oldest events.

A call meets its partners by its position in a channel. So a log counts the calls that it drops from each
channel, and a reader starts every rank's channel at the position from which all still have their calls.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

import msgspec

from rankwise.records import comm
from rankwise.sanitize.collectives import TRANSFERS


class Dropped(msgspec.Struct):
    """What one log has lost."""

    calls: dict[str, int] = {}
    """By channel."""
    unordered: set[str] = set()
    """The mailboxes with a receive from any source, whose transfers have no position that is known."""

    @property
    def total(self) -> int:
        return sum(self.calls.values())

    def drop(self, rank: int, events: Iterable[bytes]) -> list[bytes]:
        """Returns those that must be kept, since later events cannot be read without them."""
        needed = []
        for encoded in events:
            event = comm.decode(encoded)
            if isinstance(event, comm.CommEvent):
                channel = _channel(rank, event)
                self.calls[channel] = self.calls.get(channel, 0) + 1
                if event.op == "recv" and event.peer == comm.NO_RANK:
                    self.unordered.add(_mailbox(rank, event))
            elif isinstance(event, comm.GroupUsed | comm.GroupClosed | comm.Withdrawn):
                needed.append(encoded)
        return needed


class Alignment:
    def __init__(self, dropped: dict[int, Dropped]) -> None:
        """`dropped` is by rank."""
        self._positions = {rank: Counter(lost.calls) for rank, lost in dropped.items()}
        self._starts: Counter[str] = Counter()
        self._unordered: set[str] = set()
        for rank, lost in dropped.items():
            self._starts |= self._positions[rank]
            self._unordered |= lost.unordered

    def keeps(self, rank: int, encoded: bytes) -> bool:
        """Ask about each of a rank's events once, in order."""
        if not self._starts:
            return True
        event = comm.decode(encoded)
        if not isinstance(event, comm.CommEvent):
            return True
        if event.op in TRANSFERS and _mailbox(rank, event) in self._unordered:
            return False
        channel = _channel(rank, event)
        self._positions[rank][channel] += 1
        return self._positions[rank][channel] > self._starts[channel]


def last_stall(events: Sequence[bytes]) -> int | None:
    """The index of the event at which the rank was last seen waiting, unless it made a call after that."""
    for index in reversed(range(len(events))):
        event = comm.decode(events[index])
        if isinstance(event, comm.Stalled) and event.waits:
            return index
        if isinstance(event, comm.CommEvent) and not event.origin.handling:
            return None
    return None


def _mailbox(rank: int, event: comm.CommEvent) -> str:
    receiver = event.peer if event.op == "send" else rank
    return f"{event.group} {event.backend} {event.communicator} to {receiver} tag {event.tag}"


def _channel(rank: int, event: comm.CommEvent) -> str:
    if event.op == "new_group":
        return f"{event.group} made"
    if event.op not in TRANSFERS:
        return f"{event.group} {event.backend}"
    sender = rank if event.op == "send" else event.peer
    return f"{_mailbox(rank, event)} from {sender}"
