"""Every call that has not met its partners yet, and the faults found among those that have."""

from collections.abc import Iterable, Iterator, Sequence

from rankwise.records.comm import CommEvent, GroupUsed
from rankwise.records.finding import name_ranks
from rankwise.sanitize.matching.calls import Fault, Group, Posted
from rankwise.sanitize.matching.connections import Connections
from rankwise.sanitize.matching.creation import Creation
from rankwise.sanitize.matching.fit import compare_collective, compare_threads, compare_transfer
from rankwise.sanitize.matching.meetings import Channel, Mailbox, Need
from rankwise.sanitize.matching.order import OrderCheck
from rankwise.sanitize.matching.queues import DeviceQueues

_MOST_FAULTS = 16
_MailboxKey = tuple[str, str, int, int, str]
"""A group, its backend, the receiver, the tag and the kind of communicator."""


class OpenCalls:
    def __init__(self, size: int, present: frozenset[int] | None = None) -> None:
        self.size = size
        self._present = present
        self.groups: dict[str, Group] = {}
        self.order = OrderCheck()
        self.queues = DeviceQueues()
        self.connections = Connections()
        self.faults: list[Fault] = []
        self._open: list[dict[int, Posted]] = [{} for _ in range(size)]
        self._channels: dict[tuple[str, str], Channel] = {}
        self._mailboxes: dict[_MailboxKey, Mailbox] = {}
        self._creations: dict[str, Creation] = {}
        self._from_mixed_threads: dict[tuple[str, str], Sequence[Posted]] = {}
        self._conflict: Creation | None = None
        self._unreliable: set[tuple[str, str]] = set()

    def declare(self, event: GroupUsed) -> None:
        if event.group not in self.groups:
            label = f"{event.label} ({name_ranks(event.members)})" if event.members else event.label
            self.groups[event.group] = self._make_group(label, event.members)

    def post(self, rank: int, event: CommEvent) -> Posted:
        if event.op == "new_group":
            return self._create(rank, event)
        call = Posted(rank, event, self.groups[event.group])
        if self._unreliable and call.channel in self._unreliable:
            call.matched_at = event.time
            return call
        self._open[rank][event.id] = call
        if event.communicator:
            self.queues.post(call)
        if event.connects:
            self.connections.post(call)
        if call.is_transfer:
            key = _mailbox_key(call)
            if key not in self._mailboxes:
                self._mailboxes[key] = Mailbox(call.group)
            self._pair(key, self._mailboxes[key].post(call))
        elif calls := self._channel(call).post(call):
            self._close(calls)
            self._note(self.order.reconsider(compare_collective(calls)) or self.order.collective(calls))
            if event.communicator:
                self._check_threads(calls)
        return call

    def find(self, rank: int, call_id: int) -> Posted | None:
        """None once the call has met its partners."""
        return self._open[rank].get(call_id)

    def resolve(self, rank: int, call_id: int, source: int) -> None:
        if call := self.find(rank, call_id):
            key = _mailbox_key(call)
            self._pair(key, self._mailboxes[key].resolve(call, source))

    def give_up_on(self, call: Posted) -> None:
        """After a call has failed there is no telling which calls the backend will pair."""
        channel = call.channel
        self._unreliable.add(channel)
        dropped = [other for calls in self.unmatched() for other in calls]
        for other in dropped:
            if other.channel == channel:
                del self._open[other.rank][other.event.id]
                self.queues.finish((other,))
        self._channels.pop(channel, None)
        self._mailboxes = {key: box for key, box in self._mailboxes.items() if key[:2] != channel}

    def need(self, call: Posted) -> Need:
        if call.event.op == "new_group":
            return self._creations[call.event.group].need(call)
        return (
            self._mailboxes[_mailbox_key(call)].need(call)
            if call.is_transfer
            else self._channel(call).need(call)
        )

    def partners(self, call: Posted) -> Sequence[Posted]:
        """The calls that wait together with this one."""
        if call.event.op == "new_group":
            return self._creations[call.event.group].partners(call)
        return (call,) if call.is_transfer else self._channel(call).partners(call)

    def crossing(self, call: Posted) -> Posted | None:
        """The peer's unanswered transfer that would meet this one, were it not on the other communicator."""
        event = call.event
        if not call.is_transfer or not event.communicator:
            return None
        for other in self._open[event.peer].values():
            is_other_end = other.is_transfer and other.event.op != event.op and other.event.peer == call.rank
            if (
                is_other_end
                and other.channel == call.channel
                and other.event.communicator != event.communicator
            ):
                return other
        return None

    def unmatched(self) -> Iterator[Sequence[Posted]]:
        for channel in self._channels.values():
            yield from channel.unmatched()
        for mailbox in self._mailboxes.values():
            yield from ((call,) for call in mailbox.unmatched())

    def queued_transfers(self) -> Iterator[Posted]:
        """The unanswered ones."""
        for (*_, communicator), mailbox in self._mailboxes.items():
            if communicator:
                yield from mailbox.unmatched()

    def oldest_collectives(self) -> Iterator[Sequence[Posted]]:
        return filter(None, (channel.oldest() for channel in self._channels.values()))

    def leaked(self) -> bool:
        return bool(self._unreliable) or any(self.unmatched())

    def early_faults(self, dead: Iterable[int]) -> Iterator[Fault]:
        """Faults among calls whose other partners have not come, and may never."""
        if self._conflict is not None:
            yield self._conflict.fault()
        for calls in self.oldest_collectives():
            if len(calls) > 1 and (found := self.order.reconsider(compare_collective(calls))):
                yield found
        dead = set(dead)
        for key, mailbox in self._mailboxes.items():
            # A message that is too long kills its receiver before it can say who sent it.
            faults = [compare_transfer(*pair) for pair in mailbox.candidates()] if key[2] in dead else []
            yield from (found for found in faults if found)

    def _make_group(self, label: str, members: Sequence[int]) -> Group:
        """No members stand for all ranks."""
        members = members or range(self.size)
        if self._present is None:
            return Group(label, members, members)
        return Group(label, members, [rank for rank in members if rank in self._present])

    def _create(self, rank: int, event: CommEvent) -> Posted:
        if event.group not in self._creations:
            self._creations[event.group] = Creation(self._make_group)
        creation = self._creations[event.group]
        call = Posted(rank, event, creation.group(event.members, event.backend), matched_at=event.time)
        self._open[rank][event.id] = call
        if creation.post(call) and self._conflict is None and "group-mismatch" not in event.ignored:
            self._conflict = creation
        return call

    def _channel(self, call: Posted) -> Channel:
        key = call.channel
        if key not in self._channels:
            self._channels[key] = Channel(call.group)
        return self._channels[key]

    def _pair(self, key: _MailboxKey, pairs: Iterable[tuple[Posted, Posted]]) -> None:
        for pair in pairs:
            self._close(pair)
            self._note(compare_transfer(*pair))
            self.order.transfer(*pair)
        if not self._mailboxes[key]:
            del self._mailboxes[key]

    def _check_threads(self, calls: Sequence[Posted]) -> None:
        """A queued call returns at once, so its rank never sees two threads inside one group together."""
        earlier = self._from_mixed_threads.pop(calls[0].channel, None)
        if len({call.event.origin.thread for call in calls}) > 1:
            self._from_mixed_threads[calls[0].channel] = calls
            self._note(compare_threads(earlier, calls) if earlier else None)

    def _close(self, calls: Sequence[Posted]) -> None:
        latest = max([call.event.time for call in calls])
        for call in calls:
            call.matched_at = latest
            del self._open[call.rank][call.event.id]
        if calls[0].event.communicator:
            self.queues.matched(calls)

    def _note(self, found: Fault | None) -> None:
        """Of the ranks that make one mistake, the lowest are named, whichever were heard first."""
        if found is None or found.ignored:
            return
        for place, other in enumerate(self.faults):
            if _mistake(other) == _mistake(found) and found.finding.ranks < other.finding.ranks:
                self.faults.insert(place, found)
                break
        else:
            self.faults.append(found)
        del self.faults[_MOST_FAULTS:]


def _mistake(fault: Fault) -> tuple[str, set[object]]:
    return fault.finding.code, {call.event.origin.lines for call in fault.calls}


def _mailbox_key(call: Posted) -> _MailboxKey:
    event = call.event
    receiver = event.peer if event.op == "send" else call.rank
    return event.group, event.backend, receiver, event.tag, event.communicator
