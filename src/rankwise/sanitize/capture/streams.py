"""Which calls each stream of the device has to wait for, on backends that only queue their calls.

The rules are NCCL's, which XCCL copies. A call starts after all that the current stream has been told to wait
for, and after the earlier calls of its communicator. A blocking call, a wait() or an event then makes a
stream wait for it in turn. The host waits only when it synchronises, as `item()` does.
"""

import contextlib
import threading
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType

import torch

from rankwise._torch.comm import device_trace
from rankwise.devices.profile import Profile
from rankwise.records.comm import NO_RANK, CommEvent
from rankwise.sanitize.capture.calls import Call, Communicator, Link, Queuing
from rankwise.sanitize.capture.groups import Group
from rankwise.sanitize.capture.threads import Instruction, Threads, ThreadState
from rankwise.sanitize.collectives import TRANSFERS

_Frontier = dict[Communicator, Sequence[Call]]
"""The latest call or batch of each communicator, which stands for all before it. Never changed in place."""


@dataclass(frozen=True, slots=True, eq=False)
class Lane:
    """Where the calls of one form are queued."""

    device: torch.device
    profile: Profile
    is_eager: bool
    """The group's one communicator was made with it."""
    link_alone: Link
    link_in_batch: Link


def lane_of(event: CommEvent, group: Group, device: torch.device, profile: Profile) -> Lane:
    is_eager = group.is_bound and profile.splits_groups
    whole = Communicator(group, event.backend, NO_RANK)
    if event.op not in TRANSFERS:
        return Lane(device, profile, is_eager, (whole, "", NO_RANK), (whole, "", NO_RANK))
    pair = whole if is_eager else Communicator(group, event.backend, event.peer)
    return Lane(device, profile, is_eager, (pair, event.op, event.peer), (whole, event.op, event.peer))


class StreamOrder:
    """Implements `TraceListener`."""

    def __init__(self, threads: Threads) -> None:
        self._threads = threads
        self._latest: _Frontier = {}
        self._streams: dict[Hashable, _Frontier] = {}
        self._events: dict[int, _Frontier] = {}
        self._connected: set[Communicator] = set()
        self._links: set[Link] = set()

    def plan(self, call: Call, lane: Lane, thread: ThreadState, on_stream: bool) -> Queuing:
        """Where a call is about to be queued. `on_stream` is for one that is not asynchronous."""
        link = lane.link_alone if thread.batch is None else lane.link_in_batch
        communicator, device = link[0], lane.device
        is_new = link not in self._links
        if is_new:
            device_trace.install(device.type, traces_host_waits=lane.profile.traces_host_waits)
        stream = device_trace.current_handle(device)
        ahead = self._streams.get(stream, {})
        latest = self._latest.get(communicator)
        if latest and ahead.get(communicator) is not latest:
            ahead = ahead | {communicator: latest}
        return Queuing(
            communicator,
            device,
            stream,
            on_stream,
            after=tuple([calls[0].id for calls in ahead.values()]),
            batch=thread.batch[0][0].id if thread.batch else call.id,
            is_connecting=is_new and not lane.is_eager and communicator not in self._connected,
            new_link=link if is_new else None,
        )

    def connected(self, link: Link) -> None:
        self._connected.add(link[0])
        self._links.add(link)

    def queued(self, calls: Sequence[Call]) -> None:
        """A call, or a whole batch, is now on the device."""
        queuing = calls[-1].queuing
        assert queuing is not None
        newest = {queuing.communicator: calls}
        self._latest = self._latest | newest
        if queuing.on_stream:
            self._follow(queuing.stream, newest)

    def waited(self, calls: Sequence[Call]) -> None:
        """On a device that has a trace, wait() shows there as a wait for an event."""
        queuing = calls[0].queuing
        if queuing is not None and not device_trace.has_trace(queuing.device.type):
            self._follow(device_trace.current_handle(queuing.device), {queuing.communicator: calls})

    def latest_calls(self, group: Group | None = None) -> list[Call]:
        latest: list[Call] = []
        for communicator, calls in self._latest.items():
            if group is None or communicator.group is group:
                latest += calls
        return latest

    def event_recorded(self, event: int, stream: Hashable) -> None:
        thread = self._threads.states.get(threading.get_ident())
        calls = thread.queuing if thread else ()
        queuing = calls[0].queuing if calls else None
        if queuing is not None and stream != queuing.stream:
            # The backend marks the end of the call, on the communicator's own stream.
            self._events[event] = {queuing.communicator: calls}
        elif frontier := self._streams.get(stream):
            self._events[event] = frontier
        else:
            self._events.pop(event, None)

    def stream_waits(self, event: int, stream: Hashable) -> None:
        if frontier := self._events.get(event):
            self._follow(stream, frontier)

    def host_waits_for_stream(self, stream: Hashable, frame: FrameType | None) -> None:
        self._host_waits(_calls_of(self._streams.get(stream, {})), frame)

    def host_waits_for_event(self, event: int, frame: FrameType | None) -> None:
        self._host_waits(_calls_of(self._events.get(event, {})), frame)

    def host_waits_for_device(self, frame: FrameType | None) -> None:
        self._host_waits(self.latest_calls(), frame)

    @contextlib.contextmanager
    def host_waiting(self, stream: Hashable | None) -> Iterator[None]:
        thread = self._threads.current()
        before = thread.waiting
        thread.waiting = self.latest_calls() if stream is None else _calls_of(self._streams.get(stream, {}))
        try:
            yield
        finally:
            thread.waiting = before

    def _host_waits(self, calls: Sequence[Call], frame: FrameType | None) -> None:
        """Nothing says when the wait ends, so it lasts while the thread stays at this instruction."""
        if calls:
            self._threads.current().waiting_in = Instruction.of(frame), calls

    def _follow(self, stream: Hashable, others: _Frontier) -> None:
        frontier = dict(self._streams.get(stream, {}))
        implied: tuple[int, ...] = ()
        for communicator, calls in others.items():
            known = frontier.get(communicator)
            if known is None or known[0].id < calls[0].id:
                frontier[communicator] = calls
                implied += calls[0].queuing.after if calls[0].queuing else ()
        if len(frontier) > 1:
            frontier = {key: calls for key, calls in frontier.items() if calls[0].id not in implied}
        self._streams[stream] = frontier


def _calls_of(frontier: _Frontier) -> list[Call]:
    return [call for calls in frontier.values() for call in calls]
