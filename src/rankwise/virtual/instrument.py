"""The device checks inside one rank."""

import os
import socket
from collections import Counter

import msgspec

from rankwise._torch.compiler import dynamo, origins
from rankwise.devices.explanations import explain_error
from rankwise.devices.profile import CUDA
from rankwise.records.finding import Finding, locate
from rankwise.records.ignoring import is_ignored
from rankwise.records.instrument import Reporter
from rankwise.support.frames import Route, calling_route
from rankwise.virtual import faults, state
from rankwise.virtual.library import DeviceUseObserver, native
from rankwise.virtual.placement import DeviceUse

_RACE_CODES = ("stream-race", "host-race", "use-after-free")
_MAX_FINDINGS = 20


class DeviceErrors:
    """Explains errors and traces compiled code to its lines, which is all that a real accelerator allows."""

    def start(self, reporter: Reporter) -> None:
        self._reporter = reporter
        dynamo.keep_out()
        origins.install()

    def explain(self, error: BaseException) -> Finding | None:
        return explain_error(error, self._reporter.rank, self._reporter.device)

    def finish(self) -> None:
        pass

    def stop(self) -> None:
        pass


class VirtualDeviceChecks(DeviceErrors):
    def __init__(self) -> None:
        self._told: set[tuple[object, ...]] = set()
        self._counts: Counter[str] = Counter()
        self._first_uses: dict[int, Route | None] = {}
        self._observer = DeviceUseObserver(self._on_device_use)
        self._was_checking = True

    def start(self, reporter: Reporter) -> None:
        super().start(reporter)
        self._was_checking = native().rankwise_exchange_checking(any(map(reporter.wants, _RACE_CODES)))
        native().rankwise_take_group_device()
        native().rankwise_set_device_use_observer(self._observer)
        faults.listener = self._on_fault

    def explain(self, error: BaseException) -> Finding | None:
        state.has_failed = True
        return super().explain(error)

    def finish(self) -> None:
        uses = {index: locate(route, self._reporter.rank) for index, route in self._first_uses.items()}
        placement = DeviceUse(_numbering(), state.kind, self._own_device(), uses)
        self._reporter.publish(msgspec.msgpack.encode(placement))

    def stop(self) -> None:
        faults.listener = None
        native().rankwise_set_device_use_observer(None)
        native().rankwise_exchange_checking(self._was_checking)

    def _own_device(self) -> int:
        """A program may share out the devices in its own way, so what it does counts before its rank."""
        if (in_group := int(native().rankwise_take_group_device())) >= 0:
            return in_group
        if (selected := state.index_of(None)) > 0:
            return selected
        by_rank = state.index_of(self._reporter.device)
        chose_others = self._first_uses and not {0, by_rank} & self._first_uses.keys()
        return min(self._first_uses) if chose_others else by_rank

    def _on_device_use(self, device: int, file: bytes | None, line: int) -> None:
        route = calling_route()
        if route is None and file:  # On autograd's threads, the device knows who called backward().
            route = Route((os.fsdecode(file), line))
        self._first_uses[device] = route

    def _on_fault(self, fault: faults.Sighting) -> None:
        try:
            self._report(fault)
        except Exception as error:
            self._reporter.crashed(error)

    def _report(self, fault: faults.Sighting) -> None:
        if self._counts["error"] >= _MAX_FINDINGS or (fault.identity, "error") in self._told:
            return
        finding = fault.describe(self._reporter.rank)
        # A library's warning must not use up the place of an error of the user's.
        key = (fault.identity, finding.severity)
        if key in self._told or self._counts[finding.severity] >= _MAX_FINDINGS or is_ignored(finding):
            return
        self._told.add(key)
        self._counts[finding.severity] += 1
        self._reporter.report(finding)


def _numbering() -> str:
    """The same for ranks to which an index means the same device."""
    visibility, *_ = state.profile.visibility_variables or CUDA.visibility_variables
    variables = [os.environ.get("GROUP_RANK", "0"), os.environ.get(visibility, "")]
    return "/".join([socket.gethostname(), *variables])
