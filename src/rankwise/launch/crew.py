"""The rank processes of one run, as their supervisor sees them."""

import contextlib
import fcntl
import itertools
import mmap
import os
import resource
import select
import signal
import socket
import time
from collections.abc import Iterable, Iterator, Sequence, Set
from typing import Literal, NamedTuple

import msgspec

from rankwise.launch.process.stacks import DUMP_SIGNAL, Stack
from rankwise.launch.process.uplink import POSTED, Descriptors, Entry
from rankwise.launch.template import Template
from rankwise.launch.template_server import kill_group
from rankwise.launch.wire import FrameSplitter, FrameWriter

Stream = Literal["stdout", "stderr"]

_PIPE_BYTES = 2**20
_DUMP_SECONDS = 0.3
_KILL_SECONDS = 10


class Sent(msgspec.Struct, tag=True):
    rank: int
    frame: bytes


class Published(msgspec.Struct, tag=True):
    rank: int
    frames: list[bytes]


class Printed(msgspec.Struct, tag=True):
    rank: int
    stream: Stream
    data: bytes


class Exited(msgspec.Struct, tag=True):
    rank: int
    status: int
    """Negative for a signal."""
    stack: Stack


News = Sent | Published | Printed | Exited
"""Plain data, so that another machine can pass it on."""


class Terminal(NamedTuple):
    """The descriptors that a debugger in a rank talks through."""

    input: int = 0
    output: int = 1


class _Member:
    def __init__(
        self, rank: int, template: Template, entry: Entry, terminal: Terminal, buffer: mmap.mmap
    ) -> None:
        self.rank = rank
        self._buffer = buffer
        self.template = template
        self.control, their_control = (end.detach() for end in socket.socketpair())
        pipes = [os.pipe() for _ in range(4)]
        self.events, self.stacks, self.stdout, self.stderr = (reader for reader, _ in pipes)
        self.open = {self.control, *(reader for reader, _ in pipes)}
        # In the order of `Descriptors`.
        theirs = [their_control, *(writer for _, writer in pipes)]
        with contextlib.suppress(AttributeError, OSError):
            fcntl.fcntl(self.events, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        try:
            self.pid = template.start_rank(entry, [*theirs, *terminal])
        except BaseException:
            self.close()
            raise
        finally:
            for descriptor in theirs:
                os.close(descriptor)
        self._sent, self._published = FrameSplitter(), FrameSplitter()

    @property
    def waking(self) -> set[int]:
        """Half an event means a full pipe, and a rank that waits to write the rest."""
        halfway = [self.events] if self._published.pending else []
        return self.open & {self.control, self.stdout, self.stderr, *halfway}

    def read(self, descriptor: int, ready: Set[int]) -> bytes:
        """What is there now, without blocking."""
        if descriptor not in ready or descriptor not in self.open:
            return b""
        try:
            data = self._buffer[: os.readv(descriptor, [self._buffer])]
        except ConnectionError:
            data = b""
        if not data:
            self.open.remove(descriptor)
            os.close(descriptor)
        return data

    def read_messages(self, ready: Set[int], *, last: bool) -> list[Sent]:
        frames = self._sent.feed(self.read(self.control, ready))
        while last and (data := self.read(self.control, _ready(self.open & {self.control}, 0))):
            frames += self._sent.feed(data)
        return [Sent(self.rank, frame) for frame in frames]

    def read_pipes(self, ready: Set[int]) -> Iterator[News]:
        frames = self._published.feed(self.read(self.events, ready))
        if published := [frame for frame in frames if not frame.startswith(POSTED)]:
            yield Published(self.rank, published)
        if data := self.read(self.stdout, ready):
            yield Printed(self.rank, "stdout", data)
        if data := self.read(self.stderr, ready):
            yield Printed(self.rank, "stderr", data)
        yield from (Sent(self.rank, frame[1:]) for frame in frames if frame.startswith(POSTED))

    def read_stack(self) -> Stack:
        dump = self.read(self.stacks, _ready(self.open & {self.stacks}, 0))
        return Stack.parse(dump.decode(errors="replace"))

    def close(self) -> None:
        while self.open:
            os.close(self.open.pop())


class Crew:
    def __init__(
        self, templates: Sequence[Template], ranks: Sequence[int], entry: Entry, terminal: Terminal
    ) -> None:
        """The templates take turns to fork a rank."""
        self._templates = templates
        self._members: dict[int, _Member] = {}
        _allow_descriptors(len(ranks) * len(Descriptors._fields))
        # For every read, each of which would otherwise map and unmap this much memory.
        buffer = mmap.mmap(-1, _PIPE_BYTES, mmap.MAP_PRIVATE)
        try:
            for rank, template in zip(ranks, itertools.cycle(templates)):
                self._members[rank] = _Member(rank, template, entry, terminal, buffer)
        except BaseException:
            self.close()
            raise

    @property
    def running(self) -> list[int]:
        return list(self._members)

    @property
    def pids(self) -> list[int]:
        return [member.pid for member in self._members.values()]

    def send(self, rank: int, frame: bytes) -> None:
        """A rank that has died is not an error here: its exit is on its way as news."""
        member = self._members.get(rank)
        if member is not None and member.control in member.open:
            with contextlib.suppress(ConnectionError):
                FrameWriter(member.control).write(frame)

    def poll(self, timeout: float) -> list[News]:
        """Wait for news. Published events do not end the wait, so they cost the ranks no context switch."""
        members = list(self._members.values())
        waking = [end for one in members for end in one.waking]
        exits = [template.fileno() for template in self._templates if template.alive]
        ready = _ready([*waking, *exits], timeout if exits else 0)
        for template in self._templates:
            if template.fileno() in ready:
                template.collect_exits()
        statuses = {one: one.template.exit_status(one.pid) for one in members}
        # Messages are read first and given last, so all that came before them is given before them.
        messages = {one: one.read_messages(ready, last=statuses[one] is not None) for one in members}
        ready = _ready((end for one in members for end in one.open), 0)
        news: list[News] = []
        for member, status in statuses.items():
            if not ready.isdisjoint(member.open):
                news += member.read_pipes(ready)
            news += messages[member]
            if status is not None:
                news.append(Exited(member.rank, status, member.read_stack()))
                self._members.pop(member.rank).close()
        return news

    def stacks(self, ranks: Sequence[int]) -> dict[int, Stack]:
        members = [self._members[rank] for rank in ranks if rank in self._members]
        for member in members:
            member.read_stack()
            with contextlib.suppress(ProcessLookupError):
                os.kill(member.pid, DUMP_SIGNAL)
        deadline = time.monotonic() + _DUMP_SECONDS
        for member in members:
            _ready(member.open & {member.stacks}, max(deadline - time.monotonic(), 0))
        time.sleep(0.03)  # A dump is written a word at a time, and has no end mark.
        return {member.rank: member.read_stack() for member in members}

    def signal(self, rank: int, number: int) -> None:
        if rank in self._members:
            kill_group(self._members[rank].pid, number)

    def close(self) -> None:
        for rank in self._members:
            self.signal(rank, signal.SIGKILL)
        deadline = time.monotonic() + _KILL_SECONDS
        while self._members and time.monotonic() < deadline:
            self.poll(0.05)
        while self._members:
            self._members.popitem()[1].close()


def _ready(descriptors: Iterable[int], timeout: float) -> set[int]:
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    return {descriptor for descriptor, _ in poller.poll(timeout * 1000)}


def _allow_descriptors(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = count + 512
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))
