"""One block of host memory, which holds all the tensors of one staged copy."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import tempfile
import threading
import weakref
from typing import Any

import numpy as np
import torch

from rankwise._torch.memory.host_memory import mark_shared
from rankwise.devices import pinning
from rankwise.staging.errors import StagingError
from rankwise.staging.heirs import Heirs
from rankwise.support.units import format_size

SHARED_FOLDER = "/dev/shm"

_leases: list["weakref.ref[Lease]"] = []
_forking = threading.local()


class Arena:
    """It is unpinned and freed as soon as neither the stager nor any tensor refers to it."""

    def __init__(
        self, memory: "np.ndarray[Any, Any]", descriptor: int | None = None, *, forks_see_writes: bool = False
    ) -> None:
        self.memory = memory
        self.descriptor = descriptor
        self.forks_see_writes = forks_see_writes
        self.heirs: list[Heirs] = []
        """The children that were forked while a copy lay here, and would see the next in its place."""
        self.address: int = memory.ctypes.data
        self.size = len(memory)
        self._lease: weakref.ref[Lease] | None = None
        # The finalizer holds the memory, so that it is unpinned before it is freed.
        weakref.finalize(self, _release, memory, descriptor).atexit = False

    def lend(self) -> "Lease":
        lease = Lease(self)
        self._lease = weakref.ref(lease, _leases.remove)
        _leases.append(self._lease)
        return lease

    def is_used_here(self) -> bool:
        return self._lease is not None and self._lease() is not None

    def is_used_elsewhere(self) -> bool:
        """Another process's mapping holds a lock on the file, which even a kill lets go of."""
        if self.descriptor is None:
            return False
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(self.descriptor, fcntl.LOCK_UN)
        return False

    def is_inherited(self) -> bool:
        return any(heirs.are_alive() for heirs in self.heirs)

    def pass_on_to(self, heirs: Heirs) -> None:
        self.heirs = [*filter(Heirs.are_alive, self.heirs), heirs]

    def open_for_another_process(self) -> int:
        """A new descriptor, which counts as a use until it and every mapping of it are closed."""
        descriptor = os.open(f"/proc/self/fd/{self.descriptor}", os.O_RDWR)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        return descriptor


class Lease:
    """One use of an arena. Every storage cut from it holds it, so it ends when the last of them is freed."""

    def __init__(self, arena: Arena) -> None:
        self.arena = arena
        self.is_shared = arena.descriptor is not None

    def buffer(self) -> Any:
        """The arena's bytes, in an object that holds this lease."""
        buffer = (ctypes.c_ubyte * self.arena.size).from_address(self.arena.address)
        buffer.lease = self  # type: ignore[attr-defined]
        return buffer

    def storage(self, start: int, size: int) -> torch.UntypedStorage:
        whole = torch.frombuffer(self.buffer(), dtype=torch.uint8).untyped_storage()
        storage: torch.UntypedStorage = whole[start : start + size]
        if self.is_shared:
            mark_shared([storage])
        return storage


def lease_at(address: int) -> Lease | None:
    for reference in _leases.copy():
        lease = reference()
        if lease is not None and 0 <= address - lease.arena.address < lease.arena.size:
            return lease
    return None


def private_arena(size: int) -> Arena:
    return _faulted_in(Arena(_anonymous_memory(size, mmap.MAP_PRIVATE)))


def arena_to_pin(size: int) -> Arena:
    """Linux copies private pages that are pinned into every forked child, such as a DataLoader's workers."""
    return _faulted_in(Arena(_anonymous_memory(size, mmap.MAP_SHARED), forks_see_writes=True))


def _anonymous_memory(size: int, flags: int) -> "np.ndarray[Any, Any]":
    try:
        mapping = mmap.mmap(-1, size, flags=flags)
    except OSError as error:
        raise StagingError(f"cannot allocate {format_size(size)} of host memory: {error.strerror}") from error
    with contextlib.suppress(OSError, AttributeError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, dtype=np.uint8)


def torch_pinned_arena(size: int) -> Arena:
    try:
        return Arena(torch.zeros(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy())
    except RuntimeError as error:
        raise pinning.PinError(f"cannot allocate {format_size(size)} of pinned memory: {error}") from error


def shared_arena(size: int) -> Arena:
    """The file never has a name, so nothing is left of it however the process ends."""
    try:
        with tempfile.TemporaryFile(dir=SHARED_FOLDER, buffering=0) as file:
            # Claim the pages now: a write to a page that tmpfs cannot supply is a bus error.
            os.posix_fallocate(file.fileno(), 0, size)
            return _faulted_in(mapped_arena(file.fileno()))
    except OSError as error:
        raise StagingError(
            f"cannot put {format_size(size)} in {SHARED_FOLDER}: {error.strerror}. Make room there "
            "(in Docker, with --shm-size), or save from a thread with share_memory=False"
        ) from error


def mapped_arena(descriptor: int) -> Arena:
    """The caller keeps its descriptor."""
    memory = np.frombuffer(mmap.mmap(descriptor, 0), dtype=np.uint8)
    return Arena(memory, os.dup(descriptor), forks_see_writes=True)


def _faulted_in(arena: Arena) -> Arena:
    arena.memory[:: mmap.PAGESIZE] = 0
    return arena


def _release(memory: "np.ndarray[Any, Any]", descriptor: int | None) -> None:
    if descriptor is not None:
        os.close(descriptor)
    pinning.unpin_range(memory.ctypes.data)


def _before_fork() -> None:
    _forking.heirs = None
    for reference in _leases.copy():
        lease = reference()
        if lease is not None and lease.arena.forks_see_writes:
            _forking.heirs = _forking.heirs or Heirs()
            lease.arena.pass_on_to(_forking.heirs)


def _after_fork_in_parent() -> None:
    if _forking.heirs is not None:
        _forking.heirs.leave_to_the_child()
        _forking.heirs = None


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent)
