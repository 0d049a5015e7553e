"""Records the allocations of the devices that a tracker watches, and hands them over as traces."""

import contextlib
import dataclasses
import functools
import gc
import time
from collections.abc import Callable
from types import CodeType
from typing import NamedTuple

import numpy as np
import torch

from rankwise._torch.memory import allocation_tap, allocator_history
from rankwise._torch.memory.allocation_tap import AllocationSite, TapLog
from rankwise._torch.tensors.storages import live_storages
from rankwise.memory.analysis.origin import Backward, Provenance, read_stack
from rankwise.memory.analysis.replay import (
    BackwardAt,
    DeviceHistory,
    replay_snapshot,
    without_garbage_collection,
)
from rankwise.memory.analysis.trace import FailedAllocation, Trace
from rankwise.support.errors import UsageError
from rankwise.support.frames import Line


class Mark(NamedTuple):
    """An instant, by the CPU log's count and by the clock that accelerators stamp their events with."""

    position: int
    time: int


class Recorded(NamedTuple):
    device: str
    trace: Trace
    """From the start of the recording."""
    position_of: Callable[[Mark], int]
    stream_lines: list[Line]
    """The lines that called `record_stream`."""
    capacity: int | None = None
    reserved: Callable[[int], int] | None = None

    def afresh(self) -> "Recorded":
        """Without what has been worked out from it."""
        return self._replace(trace=dataclasses.replace(self.trace))


def cannot_measure(device: object, reason: object) -> UsageError:
    return UsageError(f"memory on {device} cannot be measured: {reason}")


def _present_accelerator() -> str | None:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return None if accelerator is None else accelerator.type


class Recording:
    """With no device named, it watches the CPU and every device of the accelerator."""

    def __init__(
        self, device: torch.device | None, outermost: CodeType | None, running: contextlib.ExitStack
    ) -> None:
        self._device = device
        self._accelerator = self._choose_accelerator()
        self._tap_problem: UsageError | None = None
        self._is_fresh = False
        self._requested: list[int] = []
        wants_cpu = device is None or device.type == "cpu"
        tap = functools.partial(
            allocation_tap.tapping, accelerator=bool(self._accelerator), outermost=outermost
        )
        self._has_log = False
        try:
            running.enter_context(tap(cpu=wants_cpu))
            self._has_log = True
        except UsageError as problem:
            if self._accelerator is None:
                raise cannot_measure("cpu", problem) from problem
            self._tap_problem = problem
            # Without the log, the accelerator's own trace lacks only the link to forward.
            with contextlib.suppress(UsageError):
                running.enter_context(tap(cpu=False))
                self._has_log = True
        if wants_cpu and self._tap_problem is None:
            allocation_tap.adopt(storage for storage in live_storages() if storage.device.type == "cpu")
        self._collections: list[Mark] = []
        gc.callbacks.append(self._on_collection)
        running.callback(gc.callbacks.remove, self._on_collection)
        if self._accelerator is not None:
            try:
                self._is_fresh = running.enter_context(allocator_history.recording(self._accelerator))
            except RuntimeError as error:
                raise cannot_measure(self._accelerator, str(error).partition("\n")[0]) from error
        self._start = self.mark()
        if self._accelerator is not None:
            self._requested = allocator_history.bytes_ever_requested(self._accelerator)

    def _choose_accelerator(self) -> str | None:
        present, device = _present_accelerator(), self._device
        if device is None:
            return present if present and allocator_history.has_history(present) else None
        if device.type == "cpu":
            return None
        if device.type != present or (device.index or 0) >= torch.accelerator.device_count():
            raise cannot_measure(device, "this process has no such device")
        if not allocator_history.has_history(device.type):
            raise cannot_measure(device, f"torch.{device.type} keeps no allocation history in this version")
        return device.type

    def _on_collection(self, phase: str, _info: object) -> None:
        if (phase == "stop") == (len(self._collections) % 2 == 1):
            self._collections.append(self.mark())

    def _without_old_garbage(self, whole: Trace, first: int, position_of: Callable[[Mark], int]) -> Trace:
        """Older garbage that the collector happens to free in the block would hide as many new bytes."""
        edges = [position_of(mark) for mark in list(self._collections)]
        was_collected = (np.searchsorted(edges, whole.freed) % 2 == 1) & (whole.freed <= whole.end)
        return whole.since(first, leaving_out=was_collected & (whole.born <= first))

    def mark(self) -> Mark:
        position = 0 if self._tap_problem else allocation_tap.position()
        microsecond = time.time_ns() // 1000
        # Traces count microseconds, so let this one pass before the next event.
        while self._accelerator and time.time_ns() // 1000 == microsecond:
            pass
        return Mark(position, microsecond * 1000 + 999)

    def read(self) -> list[Recorded]:
        """The accelerator's devices that were allocated on, or else the device named, or else the CPU."""
        log = allocation_tap.read_log() if self._has_log else None
        used = self._read_accelerator(self._accelerator, log) if self._accelerator else []
        if used:
            return used
        if self._device is None:
            self._check_no_accelerator_was_missed()
        if log is None or self._tap_problem is not None:
            raise cannot_measure("cpu", self._tap_problem)
        return [self._read_cpu(log)]

    def _check_no_accelerator_was_missed(self) -> None:
        present = _present_accelerator()
        if present is None or present == self._accelerator or not allocator_history.is_started(present):
            return
        if allocator_history.has_history(present):
            raise cannot_measure(present, "the device appeared after tracking began; set it up first")
        raise cannot_measure(
            present, f"torch.{present} keeps no allocation history; pass device='cpu' for the host"
        )

    def _read_cpu(self, log: TapLog) -> Recorded:
        address, size, site, born, freed = log.blocks.T
        origins = [_origin(site) for site in log.sites]
        failures = [
            FailedAllocation(at, size, None, origins[site]) for at, size, site in log.failures.tolist()
        ]
        times = np.append(0, log.times)
        first = self._start.position
        times[first] = self._start.time
        whole = Trace(
            address, size, site % len(origins), born, freed, freed, times, origins, failures=failures
        )
        trace = self._without_old_garbage(whole, first, lambda mark: mark.position)
        return Recorded("cpu", trace, lambda mark: mark.position - first, [])

    def _read_accelerator(self, kind: str, log: TapLog | None) -> list[Recorded]:
        requested = allocator_history.bytes_ever_requested(kind)
        with without_garbage_collection():
            histories = replay_snapshot(allocator_history.snapshot(kind), log and _backward_by_time(log))
        named = None if self._device is None else self._device.index
        stream_lines = _stream_lines(log, self._start.time) if log else []
        found = []
        for index in range(len(requested)) if named is None else [named]:
            history = histories.get(index) or replay_snapshot({"segments": [_unused_segment(index)]})[index]
            recorded = self._recorded(torch.device(kind, index), history, stream_lines)
            whole = history.trace
            if int(whole.size[whole.born > 0].sum()) < requested[index] - self._requested[index]:
                raise cannot_measure(
                    recorded.device, "its allocation history was stopped or cut while tracking"
                )
            found.append(recorded)
        used = [recorded for recorded in found if recorded.trace.born.any() or recorded.trace.failures]
        return used or ([] if self._device is None else found[:1])

    def _recorded(self, device: torch.device, history: DeviceHistory, stream_lines: list[Line]) -> Recorded:
        whole = history.trace

        def events_before(mark: Mark) -> int:
            return int(np.searchsorted(whole.times[1:], mark.time, "right"))

        first = 0 if self._is_fresh else events_before(self._start)
        trace = self._without_old_garbage(whole, first, events_before)
        trace.times = np.append(self._start.time, trace.times[1:])
        return Recorded(
            str(device),
            trace,
            lambda mark: max(0, events_before(mark) - first),
            stream_lines,
            allocator_history.capacity(device) if allocator_history.is_started(device.type) else None,
            lambda position: int(history.reserved[position + first]),
        )


def _unused_segment(index: int) -> dict[str, object]:
    return {"device": index, "total_size": 0, "blocks": []}


def _backward(site: AllocationSite) -> Backward | None:
    if not site.node:
        return Backward(forward=site.forward, has_ended=True) if site.forward else None
    return Backward(site.node, site.forward, is_summing=site.is_after_node and site.operator == "add")


def _origin(site: AllocationSite) -> Provenance:
    return read_stack(site.stack, _backward(site), site.operator)


def _backward_by_time(log: TapLog) -> BackwardAt:
    by_site = [_backward(site) for site in log.sites]
    since, sites = log.backward_moments[:, 0], np.append(-1, log.backward_moments[:, 1])
    return lambda times: [by_site[site] for site in sites[np.searchsorted(since, times, "right")].tolist()]


def _stream_lines(log: TapLog, since: int) -> list[Line]:
    """The latest first."""
    calls = log.record_stream_calls
    sites = (log.sites[site] for site in dict.fromkeys(calls[calls[:, 0] > since, 1][::-1].tolist()))
    return list(dict.fromkeys(filter(None, (_origin(site).line for site in sites))))
