"""Explains out-of-memory errors, and passes on what trackers find. It does no tracking of its own."""

from rankwise.memory import oom
from rankwise.memory.listening import Listener, listeners, on_rank
from rankwise.records.finding import Finding
from rankwise.records.instrument import Probe
from rankwise.session.job import Job


class MemoryInstrument:
    def start(self, probe: Probe) -> None:
        self._listener = Listener(probe.report, probe.attach, probe.rank)
        listeners.append(self._listener)
        if probe.device != "cpu":
            oom.watch(probe.device.partition(":")[0])

    def explain(self, error: BaseException) -> Finding | None:
        finding = oom.explain(error)
        return finding and on_rank(finding, self._listener.rank)

    def finish(self) -> None:
        """Each tracker has drawn its conclusions when its block ended."""

    def stop(self) -> None:
        listeners.remove(self._listener)


def instrument(_job: Job) -> MemoryInstrument:
    return MemoryInstrument()
