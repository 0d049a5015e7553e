"""Explains out-of-memory errors, and passes on what trackers find. It does no tracking of its own."""

from rankwise.instruments.scope import Scope
from rankwise.memory.live import oom
from rankwise.memory.live.listening import Listener, listeners, on_rank
from rankwise.records.finding import Finding
from rankwise.records.instrument import Reporter


class MemoryInstrument:
    def start(self, reporter: Reporter) -> None:
        self._listener = Listener(reporter.report, reporter.attach, reporter.rank)
        listeners.append(self._listener)
        if reporter.device != "cpu":
            oom.watch(reporter.device.partition(":")[0])

    def explain(self, error: BaseException) -> Finding | None:
        finding = oom.explain(error)
        return finding and on_rank(finding, self._listener.rank)

    def finish(self) -> None:
        """Each tracker has drawn its conclusions when its block ended."""

    def stop(self) -> None:
        listeners.remove(self._listener)


def instrument(_scope: Scope) -> MemoryInstrument:
    return MemoryInstrument()
