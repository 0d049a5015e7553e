"""Notices from the side that the rank has stopped, so that a call that does not block costs nothing."""

import _thread
import threading
import time
from collections.abc import Sequence

from rankwise.records import comm
from rankwise.sanitize.capture.calls import Call
from rankwise.sanitize.capture.outlet import Outlet
from rankwise.sanitize.capture.threads import Threads

_LOOK_EVERY_SECONDS = 0.1
_LOOKS_FOR_A_STALL = 3
_LOOKS_FOR_A_REMINDER = 10


class StallWatch:
    def __init__(self, outlet: Outlet, threads: Threads) -> None:
        self._outlet = outlet
        self._threads = threads
        self._stopped = threading.Event()
        self._publishing = threading.Lock()
        self._seen: dict[int, Sequence[Call]] = {}
        self._looks = 0

    def start(self) -> None:
        # Unknown to `threading`, so that programs that count or join their threads do not meet it.
        _thread.start_new_thread(self._run, ())

    def stop(self) -> None:
        with self._publishing:
            self._stopped.set()

    def _run(self) -> None:
        while not self._stopped.is_set():
            time.sleep(_LOOK_EVERY_SECONDS)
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
            if not self._stopped.is_set():
                self._outlet.publish(comm.Stalled(waits))
