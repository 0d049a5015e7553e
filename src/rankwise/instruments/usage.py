"""Counts what each rank does on a virtual device, so that a run can say whether the device was used."""

import ctypes
import sys
from collections.abc import Sequence

import msgspec

from rankwise.instruments.scope import Scope
from rankwise.records.checked import Checked
from rankwise.records.finding import Finding
from rankwise.records.instrument import Instrument, Reporter, Watcher
from rankwise.records.run import Attachment

_LIBRARIES_THAT_CHOOSE_A_DEVICE = (
    "accelerate",
    "deepspeed",
    "lightning",
    "lightning_fabric",
    "pytorch_lightning",
)


class UsageCounter:
    def start(self, reporter: Reporter) -> None:
        import torch.distributed as dist

        self._reporter = reporter
        self._operators_before = operators_so_far()
        self._began_in_a_group = dist.is_initialized()

    def explain(self, error: BaseException) -> None:
        """A rank that fails never comes to `finish`."""
        self.finish()

    def finish(self) -> None:
        usage = Checked(
            device_operators=operators_so_far() - self._operators_before,
            have_met=self._began_in_a_group,
            libraries=tuple(name for name in _LIBRARIES_THAT_CHOOSE_A_DEVICE if name in sys.modules),
        )
        self._reporter.publish(msgspec.msgpack.encode(usage))

    def stop(self) -> None:
        pass


class UsageWatcher:
    def __init__(self) -> None:
        self._latest: dict[int, Checked] = {}

    def receive(self, rank: int, events: Sequence[bytes]) -> None:
        self._latest[rank] = msgspec.msgpack.decode(events[-1], type=Checked)

    def rank_ended(self, rank: int, *, cleanly: bool) -> None:
        pass

    def poll(self, now: float) -> Sequence[Finding]:
        return ()

    def stranded(self) -> frozenset[int]:
        return frozenset()

    def leaked(self) -> bool:
        return False

    def attachments(self) -> Sequence[Attachment]:
        return ()

    def checked(self) -> Checked:
        return sum(self._latest.values(), Checked())


def instrument(scope: Scope) -> Instrument | None:
    return UsageCounter() if scope.device.is_virtual else None


def watcher(scope: Scope) -> Watcher | None:
    return UsageWatcher() if scope.device.is_virtual else None


def operators_so_far() -> int:
    from rankwise.virtual.library import native

    count = ctypes.c_uint64()
    native().rankwise_count_launches(ctypes.byref(count))
    return count.value
