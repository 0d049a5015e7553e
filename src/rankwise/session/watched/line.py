"""A watched process's line to its overseer."""

import contextlib
import fcntl
import os
import socket
import sys
from pathlib import Path

from rankwise.launch.family import ancestors
from rankwise.launch.wire import FrameWriter
from rankwise.records.finding import Finding
from rankwise.records.run import Attachment
from rankwise.session import event_log
from rankwise.session.terms import socket_address

_PIPE_BYTES = 2**20

_latest: "OverseerLine | None" = None


def own_line() -> "OverseerLine | None":
    """None unless this very process is watched."""
    return _latest if _latest is not None and _latest.is_open else None


class OverseerLine:
    """A `Sink`. A fork gets a line of its own, but only if it has something to say. Most are data loaders."""

    def __init__(self, folder: Path, rank: int, size: int) -> None:
        global _latest
        _latest = self
        self._folder = folder
        self._rank, self._size = rank, size
        self._writer: FrameWriter | None = None
        self._descriptors: list[int] = []
        os.register_at_fork(after_in_child=self.close)

    @property
    def is_open(self) -> bool:
        return self._writer is not None

    @property
    def for_stacks(self) -> int:
        """The descriptor from which the overseer reads this process's stack dumps."""
        self._open()
        return self._descriptors[1]

    def say(self, entry: event_log.Entry) -> None:
        self.publish(event_log.encode(entry))

    def report(self, finding: Finding) -> None:
        self.say(event_log.Found(finding))

    def attach(self, attachment: Attachment) -> None:
        self.say(event_log.Kept(attachment))

    def publish(self, frame: bytes) -> None:
        try:
            (self._writer or self._open()).write(frame)
        except BrokenPipeError:
            return  # The overseer's run has ended, and this process is about to be.

    def close(self) -> None:
        self._writer = None
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _open(self) -> FrameWriter:
        """The socket only hands pipes over: they hold more, and writing to them wakes nobody."""
        if self._writer is not None:
            return self._writer
        events, stacks = os.pipe(), os.pipe()
        with contextlib.suppress(OSError):
            fcntl.fcntl(events[1], fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self._descriptors = [events[1], stacks[1]]
        writer = self._writer = FrameWriter(events[1])
        writer.write(event_log.encode(self._hello()))
        with (
            contextlib.suppress(FileNotFoundError, ConnectionError),
            socket_address(self._folder) as address,
            socket.socket(socket.AF_UNIX) as connection,
        ):
            connection.connect(address)
            socket.send_fds(connection, [b"."], [events[0], stacks[0]])
        os.close(events[0])
        os.close(stacks[0])
        return writer

    def _hello(self) -> event_log.Hello:
        return event_log.Hello(
            pid=os.getpid(),
            ancestors=ancestors(os.getpid()),
            machine=socket.gethostname(),
            program=" ".join(sys.orig_argv[1:]),
            rank=self._rank,
            size=self._size,
        )
