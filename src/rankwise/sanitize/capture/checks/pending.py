"""Follows the program's asynchronous calls from their start to their wait."""

import threading
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from rankwise._torch.tensors.access import AccessWatch, Use, Version, storage_of, version_of
from rankwise.records.finding import left_to_library
from rankwise.records.ignoring import ignored_codes
from rankwise.sanitize.capture.calls import Call, info
from rankwise.sanitize.capture.outlet import Outlet
from rankwise.sanitize.capture.regions import Region
from rankwise.support.frames import Route, calling_route, library_at

__tracebackhide__ = True

_MOST_DROPPED = 4096
_RACE_HINT = "call wait() on the handle first, or give the call a copy."


@dataclass(slots=True, eq=False)
class _Buffer:
    call: Call
    storage: weakref.ref[torch.UntypedStorage]
    region: Region
    written: bool
    device_type: str
    described: str


@dataclass(slots=True, eq=False)
class _Pending:
    ignored: frozenset[str]
    buffers: list[tuple[int, _Buffer]] = field(default_factory=list)
    versions: list[tuple[weakref.ref[torch.Tensor], Version]] = field(default_factory=list)
    was_discarded_by_library: bool = False


def _has_changed(tensor: torch.Tensor | None, old: Version) -> bool:
    return tensor is not None and (now := version_of(tensor)) is not None and now.differs_from(old)


def _needs_no_wait(call: Call) -> bool:
    """A queued send has no result, and the allocator keeps its memory. Only a write to it could go wrong."""
    return call.queuing is not None and call.op == "send"


def _is_cancelled_when_dropped(call: Call) -> bool:
    """gloo cancels a transfer whose handle is dropped. A device carries it out."""
    return call.is_transfer and call.queuing is None


def _is_within_one_library_call(start: Route | None, access: Route | None) -> bool:
    """The very same route is a loop of the user's over a wrapper, which hands the handle out."""
    if start is None or access is None or start == access:
        return False
    return start.line == access.line and bool(library_at(start) and library_at(access))


class PendingWork:
    """Holds handles and tensors only weakly: keeping them alive would hide the bug of dropping them."""

    def __init__(self, outlet: Outlet) -> None:
        self._outlet = outlet
        self.calls: dict[Call, _Pending] = {}
        self.dropped: list[Call] = []
        self._by_storage: dict[int, list[_Buffer]] = {}
        self._futures: dict[Call, torch.Future[Any]] = {}
        self._device_types: set[str] = set()
        self._newest: Call | None = None
        self._lock = threading.RLock()
        self.watch = AccessWatch(self._on_access, self._device_synchronized)

    def add(self, call: Call, reads: Sequence[torch.Tensor], writes: Sequence[torch.Tensor]) -> None:
        pending = _Pending(ignored_codes())
        with self._lock:
            self.calls[call] = pending
            self._newest = call
            if "buffer-race" not in pending.ignored:
                self._add_buffers(call, pending, writes, written=True)
                self._add_buffers(call, pending, () if reads is writes else reads, written=False)
        self.update_watch()

    def settle(self, calls: Iterable[Call]) -> None:
        """The program now knows that these calls have finished, or is about to wait until they have."""
        changed = None
        with self._lock:
            for call in calls:
                if (pending := self.calls.pop(call, None)) is None:
                    continue
                self._futures.pop(call, None)
                for key, buffer in pending.buffers:
                    self._by_storage[key].remove(buffer)
                    if not self._by_storage[key]:
                        del self._by_storage[key]
                if any(_has_changed(ref(), old) for ref, old in pending.versions):
                    changed = call
        self.update_watch()
        if changed is not None:
            # Written where no dispatch mode of ours looks: on another thread, in backward, or through NumPy.
            message = f"a tensor was written while {changed.name} was still reading it"
            places = [(changed.route, "started here"), (calling_route(), "found changed here")]
            self._outlet.stop_at(self._outlet.finding("buffer-race", message, _RACE_HINT, places))

    def reached(self, calls: Sequence[Call]) -> None:
        """The program is now ordered after these calls, and so after all that they are queued behind."""
        earlier = []
        if calls and calls[0].queuing is not None:
            earlier = [call for call in list(self.calls) if calls[0].is_queued_behind(call)]
        self.settle([*earlier, *calls])

    def follow(self, calls: Iterable[Call], future: "torch.Future[Any]") -> None:
        """Callbacks may use a future's result with no wait, so its buffers are guarded until it is done."""
        for call in calls:
            if pending := self.calls.get(call):
                pending.ignored |= {"unwaited-work"}
                pending.versions.clear()
                self._futures[call] = future

    def settle_futures(self) -> None:
        if done := [call for call, future in list(self._futures.items()) if future.done()]:
            self.settle(done)

    def writers_of(self, storage_id: int) -> list[Call]:
        return [buffer.call for buffer in self._by_storage.get(storage_id, ()) if buffer.written]

    def note_drop(self, calls: Iterable[Call]) -> None:
        """Their handle has just been freed."""
        for call in calls:
            if (pending := self.calls.get(call)) is None:
                continue
            self.dropped.append(call)
            # Freed by the line that made it, and not to make room for a newer one: the user never had it.
            if call is self._newest and library_at(call.route):
                pending.was_discarded_by_library = calling_route() == call.route

    def barrier_passed(self, barrier: Call) -> None:
        """A barrier follows the group's earlier collectives, but gloo's reduce-scatter ends in wait()."""
        self.settle(
            call
            for call in list(self.calls)
            if call.shares_order_with(barrier) and call.id < barrier.id
            if not (call.backend == "gloo" and call.op.startswith("reduce_scatter"))
        )

    def check_call(self, call: Call, reads: Sequence[torch.Tensor], writes: Sequence[torch.Tensor]) -> None:
        for tensors, use in ((writes, Use(call.name, writes=True)), (reads, Use(call.name, writes=False))):
            for tensor in tensors:
                buffer = self._conflict(tensor, use)
                if buffer and not call.is_queued_behind(buffer.call):
                    self._race(buffer, tensor, use)

    def check_dropped(self) -> None:
        """Called at the next event, not at the drop, which may be the work of an exception on its way up."""
        dropped = [call for call in self.dropped if call in self.calls and call not in self._futures]
        lost = [call for call in dropped if _is_cancelled_when_dropped(call)]
        self.settle([call for call in dropped if _needs_no_wait(call) and self._has_no_buffer(call)])
        self.dropped[:] = [call for call in dropped if call in self.calls and call not in lost]
        if len(self.dropped) > _MOST_DROPPED:
            lost, self.dropped[:] = dropped, []
        self._report_unwaited(lost, "the handle of {} was dropped before it was waited for", stop=True)

    def finish(self) -> None:
        self._report_unwaited(list(self.calls), "{} was started and never waited for", stop=False)

    def close(self) -> None:
        self._by_storage.clear()
        self.watch.turn_off()

    def update_watch(self) -> None:
        with self._lock:
            if self._by_storage:
                self.watch.turn_on(list(self._device_types))
            elif self.watch.is_on:
                self.watch.turn_off()

    def _add_buffers(
        self, call: Call, pending: _Pending, tensors: Sequence[torch.Tensor], written: bool
    ) -> None:
        for tensor in tensors:
            if (storage := storage_of(tensor)) is None:
                continue
            region, key = Region.of(tensor), id(storage)
            # Views share a version, so it says nothing about one part of a storage.
            alone = key not in self._by_storage and region.covers(Region(0, storage.nbytes()))
            if alone and not written and (version := version_of(tensor)) is not None:
                pending.versions.append((weakref.ref(tensor), version))
            buffer = _Buffer(
                call, weakref.ref(storage), region, written, tensor.device.type, str(info(tensor))
            )
            self._device_types.add(buffer.device_type)
            self._by_storage.setdefault(key, []).append(buffer)
            pending.buffers.append((key, buffer))

    def _has_no_buffer(self, call: Call) -> bool:
        return all(buffer.storage() is None for _, buffer in self.calls[call].buffers)

    def _device_synchronized(self) -> None:
        calls = list(self.calls.items())
        self.settle(
            call for call, at in calls if any(buffer.device_type != "cpu" for _, buffer in at.buffers)
        )

    def _on_access(self, tensor: torch.Tensor, use: Use) -> None:
        try:
            if buffer := self._conflict(tensor, use):
                self._race(buffer, tensor, use)
        except Exception as error:
            self._outlet.crashed(error)

    def _conflict(self, tensor: torch.Tensor, use: Use) -> _Buffer | None:
        storage = storage_of(tensor) if self._by_storage else None
        buffers = self._by_storage.get(id(storage))
        if not buffers:
            return None
        region = Region.of(tensor)
        for buffer in list(buffers):
            if (future := self._futures.get(buffer.call)) is not None and future.done():
                continue
            clash = (use.writes or buffer.written) and buffer.storage() is storage
            if clash and buffer.region.overlaps(region) and (not use.partial or buffer.region.covers(region)):
                return buffer
        return None

    def _race(self, buffer: _Buffer, tensor: torch.Tensor, use: Use) -> None:
        call = buffer.call
        if not self._outlet.reporter.wants("buffer-race"):
            if pending := self.calls.get(call):
                pending.versions.clear()
            return
        verb, theirs = "written" if use.writes else "read", "writing" if buffer.written else "reading"
        message = f"a tensor is {verb} while {call.name} may still be {theirs} it"
        route = calling_route()
        places = [
            (call.route, f"started here on {buffer.described}"),
            (route, f"{info(tensor)} {verb} by {use.operator}"),
        ]
        # One finding is enough for this call, whatever the program does next.
        if pending := self.calls.get(call):
            pending.ignored |= {"unwaited-work"}
            pending.versions.clear()
        finding = self._outlet.finding("buffer-race", message, _RACE_HINT, places)
        if _is_within_one_library_call(call.route, route):
            self._outlet.report(left_to_library(finding, library_at(call.route)))
            self.settle([call])
        else:
            self._outlet.stop_at(finding)

    def _report_unwaited(self, calls: Sequence[Call], message: str, *, stop: bool) -> None:
        wanted = [call for call in calls if "unwaited-work" not in self.calls[call].ignored]
        wanted = [call for call in wanted if not _needs_no_wait(call)]
        is_librarys = all(self.calls[call].was_discarded_by_library for call in wanted)
        for call in calls:
            self.calls[call].versions.clear()
        self.settle(calls)
        if wanted:
            places = dict.fromkeys((call.route, "started here") for call in wanted)
            hint = (
                "keep every handle and call wait() on each. Until then nothing says that the data has moved."
            )
            finding = self._outlet.finding("unwaited-work", message.format(wanted[0].name), hint, places)
            # A transfer that gloo has cancelled leaves its peer waiting, so the program cannot go on.
            if is_librarys and not any(map(_is_cancelled_when_dropped, wanted)):
                self._outlet.report(left_to_library(finding, library_at(wanted[0].route)))
            elif stop:
                self._outlet.stop_at(finding)
            else:
                self._outlet.report(finding)
