"""Explains out-of-memory errors, passes on what trackers find, and tracks the whole program if asked to."""

import contextlib
import importlib

from rankwise.devices.device import Device
from rankwise.instruments.scope import Scope
from rankwise.memory.live import oom
from rankwise.memory.live.listening import Listener, listeners, on_rank
from rankwise.records.finding import Finding
from rankwise.records.ignoring import ignore
from rankwise.records.instrument import Reporter


class MemoryInstrument:
    def __init__(self, *, tracks: bool) -> None:
        self._tracks = tracks
        self._tracking = contextlib.ExitStack()

    def start(self, reporter: Reporter) -> None:
        self._listener = Listener(reporter.report, reporter.attach, reporter.rank)
        listeners.append(self._listener)
        if reporter.device != "cpu":
            oom.watch(reporter.device.partition(":")[0])
        if self._tracks:
            from rankwise.memory.live.tracker import Tracker

            self._tracking.push(Tracker().__enter__())

    def explain(self, error: BaseException) -> Finding | None:
        # A tracker that ends with the error attaches its explanation to it.
        self._tracking.__exit__(type(error), error, error.__traceback__)
        finding = oom.explain(error)
        return finding and on_rank(finding, self._listener.rank)

    def finish(self) -> None:
        """A tracker concludes when it ends. A spike is no news, since nearly every program has one."""
        if self._tracks:
            with ignore("memory-spike"):
                self._tracking.close()

    def stop(self) -> None:
        try:
            self.finish()
        finally:
            listeners.remove(self._listener)


def preload(device: Device) -> None:
    if device.kind != "cpu":
        importlib.import_module("rankwise._torch.memory.allocator_history")


def instrument(scope: Scope) -> MemoryInstrument:
    return MemoryInstrument(tracks=scope.tracks_memory)
