"""Words what the native checkers see, and sends it to whoever listens."""

import ctypes
import enum
import functools
import os
import warnings
from collections.abc import Callable
from typing import NamedTuple

from rankwise.records.finding import Finding, FindingError, Location, locate, name_ranks
from rankwise.records.ignoring import is_ignored
from rankwise.support.frames import Route, module_of, route_of
from rankwise.support.generated import is_generated
from rankwise.virtual import responsibility, state
from rankwise.virtual.library import FaultHandler, native

# As in native/core/streams.h.
_FIRST_CALLBACK_STREAM = 33
_FIRST_GROUP_STREAM = 65


class FaultKind(enum.IntEnum):
    """As `FaultKind` in native/core/faults.h."""

    STREAM_RACE = 0
    HOST_RACE = 1
    CHANGED_UNDER_COPY = 2
    REUSED_TOO_EARLY = 3
    PREVIOUS_OWNER_BUSY = 4
    SHARED_DEVICE = 5


class Side(ctypes.Structure):
    _fields_ = (
        ("raw_op", ctypes.c_char_p),
        ("file", ctypes.c_char_p),
        ("library_file", ctypes.c_char_p),
        *((name, ctypes.c_int32) for name in ("line", "library_line", "device", "stream", "writes", "rank")),
    )

    @property
    def op(self) -> str:
        name = os.fsdecode(self.raw_op)
        return "item()" if name == "_local_scalar_dense" else name

    @property
    def verb(self) -> str:
        return "writes" if self.writes else "reads"

    @property
    def place(self) -> str:
        if self.device < 0:
            return "the host"
        if self.stream >= _FIRST_GROUP_STREAM:
            return "the process group's stream"
        if self.stream >= _FIRST_CALLBACK_STREAM:
            return "a future's stream"
        return f"stream {self.stream}" if self.stream else "the default stream"

    @property
    def route(self) -> Route | None:
        if not self.file:
            return None
        line = (os.fsdecode(self.file), self.line)
        library_file = os.fsdecode(self.library_file or b"")
        if is_generated(line[0]) or is_generated(library_file):
            return route_of([(library_file, self.library_line), line] if library_file else [line])
        if not module_of(library_file):
            return Route(line)
        return Route(line, ((library_file, self.library_line),))

    @property
    def access(self) -> responsibility.Access:
        is_side_stream = self.device >= 0 and 0 < self.stream < _FIRST_CALLBACK_STREAM
        return responsibility.Access(self.route, (self.device, self.stream) if is_side_stream else None)

    def at(self, rank: int | None, note: str = "") -> tuple[Location, ...]:
        return locate(self.route, rank, note or f"{self.op} {self.verb} on {self.place}")


class Fault(ctypes.Structure):
    _fields_ = (("kind", ctypes.c_int32), ("earlier", Side), ("later", Side), ("freed", Side))

    @property
    def identity(self) -> tuple[object, ...]:
        """Equal in every turn of a loop, and for all that follows from not waiting for one line."""
        return self.kind, self.earlier.route


class Sighting(NamedTuple):
    identity: object
    describe: Callable[[int | None], Finding]
    """Words it for a rank, which takes too long to do in each turn of a loop."""


listener: Callable[[Sighting], None] | None = None
"""With none, a fault is raised from the operator, or is a warning where nothing can be raised."""


def report(sighting: Sighting) -> None:
    """For a fault that is found outside the native part."""
    if listener is not None:
        listener(sighting)
        return
    finding = sighting.describe(None)
    if is_ignored(finding):
        return
    if finding.severity == "error":
        raise FindingError(finding)
    warnings.warn(str(finding), RuntimeWarning, stacklevel=2)


def _on_fault(address: int, can_raise: int) -> None:
    fault = Fault.from_address(address)
    if listener is not None:
        listener(Sighting(fault.identity, functools.partial(describe, fault)))
        return
    finding = describe(fault, None)
    if is_ignored(finding):
        return
    if can_raise and finding.severity == "error":
        native().rankwise_raise(str(finding).encode(errors="replace"))
    else:
        warnings.warn(str(finding), RuntimeWarning, stacklevel=2)


HANDLER = FaultHandler(_on_fault)


def describe(fault: Fault, rank: int | None) -> Finding:
    if fault.kind == FaultKind.SHARED_DEVICE:
        return _shared_device(fault, rank)
    code, message, hint, locations = _WORDINGS[FaultKind(fault.kind)](fault, rank)
    ranks = () if rank is None else (rank,)
    finding = Finding(code=code, message=message, hint=hint, ranks=ranks, locations=locations)
    return responsibility.assign(finding, fault.earlier.access, fault.later.access)


_Wording = tuple[str, str, str, tuple[Location, ...]]


def _stream_race(fault: Fault, rank: int | None) -> _Wording:
    earlier, later = fault.earlier, fault.later
    elsewhere = f" of {state.kind}:{earlier.device}" if earlier.device != later.device else ""
    message = (
        f"{later.op} {later.verb} memory on {later.place} that {earlier.op} may still be "
        f"{'writing' if earlier.writes else 'reading'} on {earlier.place}{elsewhere}"
    )
    if earlier.stream >= _FIRST_GROUP_STREAM:
        hint = (
            f"call the {earlier.op}'s wait() first. It orders only the stream that is current at that call."
        )
    else:
        hint = "make the second stream wait for the first, with second.wait_stream(first) or an event."
    return "stream-race", message, hint, earlier.at(rank) + later.at(rank)


_COPY = "copy_"


def _user_of_host_memory(side: Side) -> tuple[str, str]:
    """What it is called, and how to wait for it."""
    if side.op != _COPY:
        return f"the kernel {side.op}", "synchronize the kernel's stream, or an event recorded after it."
    wait = "synchronize the copy's stream, or an event recorded after it, or drop non_blocking=True."
    return "a non-blocking copy", wait


def _host_race(fault: Fault, rank: int | None) -> _Wording:
    earlier, use = fault.earlier, fault.later
    user, wait = _user_of_host_memory(earlier)
    if earlier.op == _COPY:
        user += " from the device" if earlier.writes else " to the device"
    message = (
        f"the host {use.verb} a tensor that {user} may still be {'filling' if earlier.writes else 'reading'}"
    )
    return "host-race", message, f"first {wait}", earlier.at(rank) + use.at(rank)


def _changed_under_copy(fault: Fault, rank: int | None) -> _Wording:
    user, wait = _user_of_host_memory(fault.earlier)
    message = f"pinned memory was changed, outside torch, while {user} may still have been reading it"
    locations = fault.earlier.at(rank) + fault.later.at(rank, "the host waits only here")
    return "host-race", message, f"before writing to it, as through NumPy, {wait}", locations


def _reused_too_early(fault: Fault, rank: int | None) -> _Wording:
    earlier, later = fault.earlier, fault.later
    message = (
        f"a tensor was freed while {earlier.op} may still be using it on {earlier.place}, "
        f"and its memory can be handed to {later.op}"
    )
    hint = (
        "call tensor.record_stream(stream) for the stream that uses it, or make the stream that "
        "allocated it wait for that one before the tensor is freed."
    )
    return "use-after-free", message, hint, earlier.at(rank) + fault.freed.at(rank, "freed") + later.at(rank)


def _previous_owner_busy(fault: Fault, rank: int | None) -> _Wording:
    earlier, later = fault.earlier, fault.later
    message = (
        f"{later.op} writes a new tensor on {later.place}, but its memory came from {earlier.place}, "
        f"where {earlier.op} may still be using it for a tensor that was freed"
    )
    hint = "allocate on the writing stream, or make that one wait for the allocating stream first."
    return (
        "use-after-free",
        message,
        hint,
        earlier.at(rank) + fault.freed.at(rank, "allocated") + later.at(rank),
    )


_WORDINGS: dict[FaultKind, Callable[[Fault, int | None], _Wording]] = {
    FaultKind.STREAM_RACE: _stream_race,
    FaultKind.HOST_RACE: _host_race,
    FaultKind.CHANGED_UNDER_COPY: _changed_under_copy,
    FaultKind.REUSED_TOO_EARLY: _reused_too_early,
    FaultKind.PREVIOUS_OWNER_BUSY: _previous_owner_busy,
}


def _shared_device(fault: Fault, rank: int | None) -> Finding:
    sides = sorted((fault.earlier, fault.later), key=lambda side: side.rank)
    device = f"{state.kind}:{fault.later.device}"
    ranks = tuple(side.rank for side in sides)
    return Finding(
        code="wrong-device",
        message=f"{name_ranks(ranks)} both use {device} in one {fault.later.op}, which NCCL refuses",
        hint="call torch.accelerator.set_device_index(local_rank) in each rank before it makes any tensor. "
        "Object collectives, and a device named with no index, use the current device.",
        ranks=ranks,
        locations=tuple(at for side in sides for at in side.at(side.rank, f"{side.op} on {device}")),
    )
