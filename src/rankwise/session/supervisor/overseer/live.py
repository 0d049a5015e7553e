"""The overseer itself: takes in the processes that announce themselves, reads their logs, and ends hangs."""

import contextlib
import os
import select
import signal
import socket
import struct
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from rankwise.launch import WATCH_VARIABLE
from rankwise.launch.family import send_signal
from rankwise.launch.process.stacks import DUMP_SIGNAL, Stack, fatal_signal
from rankwise.launch.wire import FrameSplitter
from rankwise.records.ignoring import is_ignored
from rankwise.session import event_log
from rankwise.session.supervisor.overseer.archive import Archive
from rankwise.session.supervisor.overseer.strangers import Strangers
from rankwise.session.supervisor.overseer.worlds import Gathering, Member, Tidings, Worlds
from rankwise.session.terms import Terms, socket_address, write_terms

_READ_BYTES = 2**20
_HANDOVER_SECONDS = 5
_DUMP_SECONDS = 0.3
_TERMINATE_SECONDS = 0.3
"""From SIGTERM to SIGKILL."""
_STRANDED_SECONDS = 10
"""For the launcher or the program to deal with ranks that wait for a failed one."""


class _Followed:
    def __init__(self, pid: int, events: int, stacks: int) -> None:
        self.pid = pid
        self.events, self.stacks = events, stacks
        self.splitter = FrameSplitter()
        self.member: Member | None = None
        self.archive: Archive | None = None
        self.kill_at: float | None = None
        for descriptor in (events, stacks):
            os.set_inheritable(descriptor, False)
            os.set_blocking(descriptor, False)

    def read_events(self) -> tuple[list[bytes], bool]:
        """The frames that have come, and whether they are the last. One read empties the pipe."""
        frames: list[bytes] = []
        for _ in range(2):
            try:
                data = os.read(self.events, _READ_BYTES)
            except BlockingIOError:
                break
            if not data:
                return frames, True
            frames += self.splitter.feed(data)
        return frames, False

    def read_dump(self) -> str:
        with contextlib.suppress(BlockingIOError):
            return os.read(self.stacks, _READ_BYTES).decode(errors="replace")
        return ""

    def signal(self, number: int) -> None:
        if self.member is not None and self.pid > 0:
            send_signal(self.pid, number)

    def close(self) -> None:
        os.close(self.events)
        os.close(self.stacks)


class Overseer:
    """It has no thread. Whoever owns it calls `poll` many times a second, after `begin`."""

    def __init__(self, folder: Path, events: Path | None = None) -> None:
        """`folder` is empty and private, and its owner removes it. The logs are stored in `events`."""
        self._folder = folder
        self._events = events
        self._listener = socket.socket(socket.AF_UNIX)
        with socket_address(folder) as address:
            self._listener.bind(address)
        self._listener.listen(socket.SOMAXCONN)
        self._listener.setblocking(False)
        self._arrivals = select.poll()
        self._arrivals.register(self._listener, select.POLLIN)
        self._followed: list[_Followed] = []
        self._strangers = Strangers(time.monotonic())
        self._stranded_since: dict[Gathering, float] = {}
        self._worlds: Worlds | None = None
        self.processes = 0
        """How many have been watched."""

    @property
    def environment(self) -> dict[str, str]:
        """What brings a process, and all that descend from it, under this overseer."""
        return {WATCH_VARIABLE: str(self._folder)}

    @property
    def members(self) -> list[Member]:
        """Those whose processes still live."""
        return [followed.member for followed in self._followed if followed.member is not None]

    def begin(self, terms: Terms) -> None:
        """Also to change the terms for the processes that come from now on."""
        write_terms(self._folder, terms)
        self._worlds = self._worlds or Worlds(terms.scope, may_lack_ranks=self._events is not None)
        self._worlds.scope = terms.scope

    def poll(self, roots: Iterable[int], *, is_last: bool = False) -> Tidings:
        """`roots` are the processes whose descendants should all be watched."""
        if self._worlds is None:
            return Tidings()
        now = time.monotonic()
        self._accept()
        self._read(self._worlds)
        tidings = self._worlds.poll(now, is_last=is_last)
        tidings.findings += self._strangers.look(roots, now)
        tidings.findings = [
            one for one in tidings.findings if not is_ignored(one, self._worlds.scope.ignored)
        ]
        for world in self._worlds.open.values():
            if world.is_doomed or self._is_stranded(world, now):
                self.stop(world.running)
        for followed in self._followed:
            if followed.kill_at is not None and now > followed.kill_at:
                followed.signal(signal.SIGKILL)
        return tidings

    def expect_deaths(self) -> None:
        """The run is being ended from outside."""
        if self._worlds is not None:
            self._worlds.is_stopping = True

    def stop(self, members: Sequence[Member]) -> None:
        """Note where these processes stand, and end them."""
        chosen = [one for one in self._followed if one.member in members and one.kill_at is None]
        if not chosen or self._worlds is None:
            return
        for followed, stack in zip(chosen, _stacks_of(chosen), strict=True):
            if followed.member is not None:
                self._worlds.stopped(followed.member, stack)
            followed.signal(signal.SIGTERM)
            followed.kill_at = time.monotonic() + _TERMINATE_SECONDS

    def close(self) -> None:
        """Kills the processes that are still watched, wherever they have gone."""
        self._listener.close()
        while self._followed:
            followed = self._followed.pop()
            if not followed.read_events()[1]:
                followed.signal(signal.SIGKILL)
            followed.close()

    def _accept(self) -> None:
        while self._arrivals.poll(0):
            try:
                connection, _ = self._listener.accept()
            except BlockingIOError:
                return
            with connection, contextlib.suppress(OSError):
                connection.settimeout(_HANDOVER_SECONDS)
                _, descriptors, _, _ = socket.recv_fds(connection, 1, 2)
                if len(descriptors) == 2:
                    self._followed.append(_Followed(_peer_of(connection), *descriptors))

    def _read(self, worlds: Worlds) -> None:
        """Every log is read before any death is judged, since a peer's failure may be what explains it."""
        ended = []
        for followed in self._followed:
            frames, has_ended = followed.read_events()
            if frames:
                self._hear(worlds, followed, frames)
            if has_ended:
                ended.append(followed)
        dumps = {followed: followed.read_dump() for followed in ended}
        # A crash comes before the SIGTERM with which a launcher answers it, and that leaves a stack.
        for followed in sorted(ended, key=lambda one: bool(dumps[one]) and not fatal_signal(dumps[one])):
            if followed.member is not None:
                end = event_log.Ended(Stack.parse(dumps[followed]), fatal_signal(dumps[followed]))
                self._hear(worlds, followed, [event_log.encode(end)])
            self._followed.remove(followed)
            followed.close()

    def _hear(self, worlds: Worlds, followed: _Followed, frames: list[bytes]) -> None:
        if followed.member is None:
            hello = event_log.decode(frames[0])
            if not isinstance(hello, event_log.Hello):
                raise ValueError("an event log must start with its process's hello")
            followed.member = worlds.admit(hello)
            followed.archive = Archive(self._events, worlds.scope, hello) if self._events else None
            self.processes += 1
        if followed.archive is not None:
            followed.archive.add(frames)
        worlds.hear(followed.member, frames)

    def _is_stranded(self, world: Gathering, now: float) -> bool:
        waiting = {member.state.rank for member in world.running}
        if not waiting or not waiting <= world.watchers.stranded():
            self._stranded_since.pop(world, None)
            return False
        return now > self._stranded_since.setdefault(world, now) + _STRANDED_SECONDS


def _peer_of(connection: socket.socket) -> int:
    """Its pid as it is here, or 0. In a container, the one that it tells is some other process's."""
    credentials = struct.Struct("iII")
    pid, _, _ = credentials.unpack(
        connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size)
    )
    return int(pid)


def _stacks_of(chosen: Sequence[_Followed]) -> list[Stack]:
    for followed in chosen:
        followed.read_dump()
        followed.signal(DUMP_SIGNAL)
    deadline = time.monotonic() + _DUMP_SECONDS
    for followed in chosen:
        poller = select.poll()
        poller.register(followed.stacks, select.POLLIN)
        poller.poll(max(deadline - time.monotonic(), 0) * 1000)
    time.sleep(0.03)  # A dump is written a word at a time, and has no end mark.
    return [Stack.parse(followed.read_dump()) for followed in chosen]
