"""Turns a fresh fork into a rank: its own streams, its own exit, and its lines to the supervisor."""

import ctypes
import io
import os
import signal
import sys
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from rankwise.launch.family import end_with_parent
from rankwise.launch.process import stacks
from rankwise.launch.process.shutdown import forget_inherited_exit_handlers, leave
from rankwise.launch.wire import FrameWriter, read_frame

POSTED = b"\xff"
"""Marks a message among the events. No checker has this number."""

_libc = ctypes.CDLL(None)


class Descriptors(NamedTuple):
    control: int
    events: int
    stacks: int
    stdout: int
    stderr: int
    terminal_in: int
    terminal_out: int


class Uplink:
    """A rank's lines to its supervisor."""

    def __init__(self, descriptors: Descriptors) -> None:
        self._descriptors = descriptors
        self.send = FrameWriter(descriptors.control).write
        """Wakes the supervisor."""
        self.publish = FrameWriter(descriptors.events).write
        """Cheaper: read in bulk some milliseconds later, and always before what is sent after it."""

    def post(self, frame: bytes) -> None:
        """Like `send`, for a message that can wait. It travels as an event, so it may overtake sent ones."""
        self.publish(POSTED + frame)

    def receive(self) -> bytes | None:
        return read_frame(self._descriptors.control)

    def read_from_terminal(self) -> None:
        os.dup2(self._descriptors.terminal_in, 0)

    def write_to_terminal(self) -> None:
        os.dup2(self._descriptors.terminal_out, 1)
        os.dup2(self._descriptors.terminal_out, 2)

    def write_to_supervisor(self) -> None:
        os.dup2(self._descriptors.stdout, 1)
        os.dup2(self._descriptors.stderr, 2)


Entry = Callable[[Uplink], None]


def become_rank(entry: Entry, descriptors: Descriptors, template: int) -> NoReturn:
    os.setpgid(0, 0)
    _die_with(template)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    uplink = Uplink(descriptors)
    uplink.write_to_supervisor()
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    _reopen_standard_streams()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    stacks.dump_to(descriptors.stacks)
    forget_inherited_exit_handlers()
    entry(uplink)
    leave(0)


def _die_with(template: int) -> None:
    end_with_parent()
    if os.getppid() != template:
        os._exit(1)


def _reopen_standard_streams() -> None:
    """Unbuffered, as under torchrun, so that a crash loses nothing."""
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(
            io.FileIO(number, "w", closefd=False), "utf-8", "backslashreplace", write_through=True
        )
        for number in (1, 2)
    )
    for original in (sys.__stdout__, sys.__stderr__):
        if original is not None and not original.closed:
            original.reconfigure(write_through=True, line_buffering=True)
