"""What each thread of the rank is doing, and whether any of them could still make a call."""

import concurrent.futures.thread
import functools
import os
import re
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType, ModuleType
from typing import NamedTuple

import torch

from rankwise.sanitize.capture.calls import Call
from rankwise.sanitize.guesses.scopes import read_variable
from rankwise.support.frames import Line, Owner, calling_line, owner_of, top_package, user_line, walk

_DISTRIBUTED = os.path.join(os.path.dirname(torch.__file__), "distributed", "")
_COUNTERS = re.compile(r"[-_]?\d+")
_started_at: weakref.WeakKeyDictionary[threading.Thread, Line | None] = weakref.WeakKeyDictionary()

Started = tuple[Call, Sequence[torch.Tensor], Sequence[torch.Tensor]]
"""A call with the tensors that it reads and writes."""


class Instruction(NamedTuple):
    """Where a thread is. It keeps no frame alive."""

    frame: int = 0
    code: CodeType | None = None
    offset: int = 0

    @classmethod
    def of(cls, frame: FrameType | None) -> "Instruction":
        return cls() if frame is None else cls(id(frame), frame.f_code, frame.f_lasti)


@dataclass(slots=True, eq=False)
class ThreadState:
    name: str
    """Without counters, so that it is the same on all ranks. Empty for the main thread and torch's own."""
    native: bool
    """Started by torch, such as an autograd thread."""
    waiting: Sequence[Call] = ()
    """A new object for each wait."""
    waiting_in: tuple[Instruction, Sequence[Call]] | None = None
    """The Python instruction that runs a C++ function, which will not return before these calls end."""
    queuing: Sequence[Call] = ()
    """The call or batch that the backend is putting on the device."""
    about_to_wait: tuple[int, Sequence[Call]] = (0, ())
    """The id of the handle of a blocking call that has just been started."""
    in_method: bool = False
    options: object = None
    """Those of that method, until it runs its operator."""
    started: Started | None = None
    batch: list[Started] | None = None
    in_backward: bool = False


@functools.cache
def note_thread_starts() -> None:
    """A pool's worker has none of the user's frames, so its calls are shown where it was started."""
    start = threading.Thread.start

    @functools.wraps(start)
    def note_and_start(thread: threading.Thread) -> None:
        _started_at[thread] = calling_line()
        start(thread)

    threading.Thread.start = note_and_start  # type: ignore[method-assign,assignment]


class Threads:
    def __init__(self) -> None:
        self._main = threading.get_ident()
        self._older = {thread.ident for thread in threading.enumerate()} - {self._main}
        self.states = {self._main: ThreadState("", native=False)}
        self._owners: dict[int, weakref.ref[threading.Thread]] = {}

    def current(self) -> ThreadState:
        ident = threading.get_ident()
        if ident == self._main:
            return self.states[ident]
        owner = self._owners.get(ident)
        if ident not in self.states or (owner is not None and not _is_alive(owner())):
            self._meet(ident)
        return self.states[ident]

    def borrowed_line(self) -> Line | None:
        """A line for a call whose own thread runs none of the user's code."""
        if owner := self._owners.get(threading.get_ident()):
            return _started_at.get(owner() or threading.main_thread())
        idents = [ident for ident, state in list(self.states.items()) if state.in_backward]
        return self.line_of(idents[0] if idents else self._main)

    def line_of(self, ident: int) -> Line | None:
        return user_line(walk(sys._current_frames().get(ident)))

    def waits(self) -> dict[int, Sequence[Call]]:
        """What each blocked thread waits for; nothing if any thread might yet communicate."""
        states = dict(self.states)
        if not any(state.waiting or state.waiting_in for state in states.values()):
            return {}
        frames = sys._current_frames()
        del frames[threading.get_ident()]
        waits = {ident: calls for ident in states if (calls := _awaited(states[ident], frames.get(ident)))}
        autograd_waits = any(states[ident].native for ident in waits)
        threads = {thread.ident: thread for thread in threading.enumerate()}
        parked = busy = False
        for ident, frame in frames.items():
            state = states.get(ident)
            if ident in waits or (state is None and (ident in self._older or ident not in threads)):
                continue
            if state is not None and state.in_backward and autograd_waits:
                continue
            if _is_parked(frame):
                parked = parked or state is not None or _may_communicate(frame, threads[ident])
            elif state is not None or _may_communicate(frame, threads[ident]):
                return {}
            else:
                busy = True
        # A thread that never communicates can still wake one that does.
        return {} if parked and busy else waits

    def _meet(self, ident: int) -> None:
        threads = (thread for thread in threading.enumerate() if thread.ident == ident)
        thread = next((thread for thread in threads if type(thread).__name__ != "_DummyThread"), None)
        self._owners.pop(ident, None)
        if thread is not None:
            self._owners[ident] = weakref.ref(thread)
        name = "" if thread is None else _COUNTERS.sub("", thread.name) or "unnamed"
        self.states[ident] = ThreadState(name, native=thread is None)


def _is_alive(thread: threading.Thread | None) -> bool:
    return thread is not None and thread.is_alive()


def _awaited(state: ThreadState, frame: FrameType | None) -> Sequence[Call]:
    if state.waiting or state.waiting_in is None:
        return state.waiting
    instruction, calls = state.waiting_in
    return calls if instruction == Instruction.of(frame) else ()


def _is_parked(frame: FrameType) -> bool:
    """Waiting without a time-out for something that only another thread can do."""
    code = frame.f_code
    if code.co_filename == concurrent.futures.thread.__file__:
        return code.co_name == "_worker"
    if code.co_filename != threading.__file__:
        return False
    if code.co_name in ("wait", "join"):
        return read_variable(frame, "timeout") is None
    return code.co_name == "_shutdown" or (
        code.co_name == "_wait_for_tstate_lock" and read_variable(frame, "timeout") == -1
    )


def _may_communicate(frame: FrameType, thread: threading.Thread) -> bool:
    """False for the likes of a progress bar's monitor and a data loader's feeder."""
    if isinstance(thread, threading.Timer):
        code = getattr(thread.function, "__code__", None)
        return code is None or owner_of(code.co_filename) is Owner.USER
    return any(map(_knows_torch, _stack(frame)))


def _knows_torch(frame: FrameType) -> bool:
    filename = frame.f_code.co_filename
    if owner_of(filename) is Owner.LIBRARY:
        modules = (value for value in list(frame.f_globals.values()) if type(value) is ModuleType)
        return any(top_package(module.__name__) == "torch" for module in modules)
    return owner_of(filename) is Owner.USER or filename.startswith(_DISTRIBUTED)


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back
