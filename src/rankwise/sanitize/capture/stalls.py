"""Notices from the side that the rank has stopped, so that a call that does not block costs nothing."""

import _thread
import os
import threading
from collections.abc import Callable, Sequence
from time import sleep  # By name, since tests patch `time`.

from rankwise.records import comm
from rankwise.sanitize.capture.calls import Call
from rankwise.sanitize.capture.outlet import Outlet
from rankwise.sanitize.capture.threads import Threads

_LOOK_EVERY_SECONDS = 0.1
_LOOKS_FOR_A_STALL = 3
_LOOKS_FOR_A_REMINDER = 10


class _Lookout:
    """One thread for tests that follow each other closely. It ends when it finds nothing to look at."""

    _has_thread: bool

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def add(self, look: Callable[[], None]) -> None:
        with self._lock:
            self._looks.add(look)
            if not self._has_thread:
                # Unknown to `threading`, so that programs that count or join their threads do not meet it.
                _thread.start_new_thread(self._run, ())
                self._has_thread = True

    def remove(self, look: Callable[[], None]) -> None:
        with self._lock:
            self._looks.discard(look)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._looks: set[Callable[[], None]] = set()
        self._has_thread = False

    def _run(self) -> None:
        try:
            while self._look_once():
                pass
        except BaseException:
            self._has_thread = False  # The next test gets a new one.
            raise

    def _look_once(self) -> bool:
        sleep(_LOOK_EVERY_SECONDS)
        with self._lock:
            looks = list(self._looks)
            self._has_thread = bool(looks)
        for look in looks:
            look()
        return bool(looks)


_lookout = _Lookout()


class StallWatch:
    def __init__(self, outlet: Outlet, threads: Threads) -> None:
        self._outlet = outlet
        self._threads = threads
        self._is_stopped = False
        self._publishing = threading.Lock()
        self._seen: dict[int, Sequence[Call]] = {}
        self._looks = 0

    def start(self) -> None:
        _lookout.add(self._look_guarded)

    def stop(self) -> None:
        _lookout.remove(self._look_guarded)
        with self._publishing:
            self._is_stopped = True

    def _look_guarded(self) -> None:
        with self._outlet.guard():
            self._look()

    def _look(self) -> None:
        waits = self._threads.waits()
        if waits != self._seen:
            if self._looks >= _LOOKS_FOR_A_STALL:
                self._publish(())
            self._seen, self._looks = waits, 0
        self._looks += bool(waits)
        if self._looks == _LOOKS_FOR_A_STALL:
            self._check_second_waits(waits)
        # Said again from time to time, since a call by a short-lived thread cancels it.
        if self._looks % _LOOKS_FOR_A_REMINDER == _LOOKS_FOR_A_STALL:
            self._publish(tuple(self._describe(ident, calls) for ident, calls in waits.items()))

    def _describe(self, ident: int, calls: Sequence[Call]) -> comm.Wait:
        is_connecting = any(call.queuing and call.queuing.is_connecting for call in calls)
        return comm.Wait(tuple(call.id for call in calls), self._threads.line_of(ident), is_connecting)

    def _check_second_waits(self, waits: dict[int, Sequence[Call]]) -> None:
        for ident, (call, *_) in waits.items():
            if call.waited and call.is_transfer and call.queuing is None:
                places = [(call.route, "started here"), (self._threads.line_of(ident), "blocked here")]
                message = f"a second wait() on the handle of {call.name} never returns on {call.backend}"
                hint = "wait once for each send and receive, then drop its handle."
                self._outlet.report(self._outlet.finding("deadlock", message, hint, places))

    def _publish(self, waits: tuple[comm.Wait, ...]) -> None:
        with self._publishing:
            if not self._is_stopped:
                self._outlet.publish(comm.Stalled(waits))
