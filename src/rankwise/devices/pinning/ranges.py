"""The ranges that this process has pinned. Not every vendor can be asked, so we keep the map ourselves."""

import bisect
import contextlib
import os
import threading
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import torch

from rankwise._torch.memory.host_memory import bytes_of, fix_size, guard_moves, unguard_moves
from rankwise.devices.pinning.vendors import PinError, Registrar, find_registrar
from rankwise.support.units import format_size


class _Range(NamedTuple):
    end: int
    registrar: Registrar


# Reentrant, because the garbage collector can unpin at any point. So `_starts` is changed in single
# steps, and a search of it is repeated if it shrank meanwhile.
_lock = threading.RLock()
_starts: list[int] = []
_ranges: dict[int, _Range] = {}
_finalizers: "weakref.WeakKeyDictionary[torch.UntypedStorage, weakref.finalize[..., torch.UntypedStorage]]"
_finalizers = weakref.WeakKeyDictionary()


def pin_range(address: int, size: int) -> None:
    """The caller must call `unpin_range` before it frees the memory."""
    registrar = find_registrar()
    with _lock:
        if _end_of_last_range_before(address + size) > address:
            raise PinError(f"cannot pin {format_size(size)} at {address:#x}: part of it is already pinned")
        try:
            registrar.register(address, size)
        except Exception as error:
            raise PinError(f"cannot pin {format_size(size)} of host memory: {error}") from error
        _ranges[address] = _Range(address + size, registrar)
        bisect.insort(_starts, address)


def unpin_range(address: int) -> None:
    with _lock:
        if (pinned := _ranges.pop(address, None)) is None:
            return
        _starts.remove(address)
        try:
            pinned.registrar.unregister(address)
        except Exception as error:
            raise PinError(f"cannot unpin the host memory at {address:#x}: {error}") from error


def pin(tensor: torch.Tensor) -> torch.Tensor:
    """Pin a host tensor's storage where it lies, shared or not, until `unpin` or until it is freed.

    Returns the same tensor. Its storage can no longer be resized.
    """
    if not _is_dense_on_host(tensor):
        raise PinError(f"only dense host tensors can be pinned, not {tensor.layout} on {tensor.device}")
    storage = tensor.untyped_storage()
    with _lock:
        if storage.nbytes() and not is_pinned(tensor):
            _pin_storage(storage)
            fix_size(storage)
            guard_moves(storage, _unpinned)
    return tensor


def unpin(tensor: torch.Tensor) -> None:
    """Undo `pin`. Copies to and from the tensor must have finished."""
    if not is_pinned(tensor):
        return
    storage = tensor.untyped_storage()
    if (finalizer := _finalizers.pop(storage, None)) is None:
        raise PinError(
            "cannot unpin a tensor that pin() did not pin; its memory is unpinned when it is freed"
        )
    unguard_moves(storage)
    finalizer()


def is_pinned(tensor: torch.Tensor) -> bool:
    """Like `Tensor.is_pinned()`, but also right on accelerators that do not tell torch."""
    if not _is_dense_on_host(tensor):
        return False
    storage = tensor.untyped_storage()
    start = storage.data_ptr()
    with _lock:
        is_ours = _end_of_last_range_before(start + 1) >= start + max(storage.nbytes(), 1)
        is_partly_ours = _end_of_last_range_before(start + storage.nbytes()) > start
    # Asked of a conjugate or negative view, torch answers for a copy.
    return is_ours or (not is_partly_ours and bytes_of(storage).is_pinned())


def _is_dense_on_host(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.layout == torch.strided


def _end_of_last_range_before(address: int) -> int:
    while True:
        count = len(_starts)
        index = bisect.bisect_left(_starts, address)
        ends = [_ranges[start].end for start in _starts[max(index - 1, 0) : index] if start in _ranges]
        if len(_starts) == count:
            return ends[0] if ends else 0


def _pin_storage(storage: torch.UntypedStorage) -> None:
    pin_range(storage.data_ptr(), storage.nbytes())
    finalizer = _finalizers[storage] = weakref.finalize(storage, unpin_range, storage.data_ptr())
    finalizer.atexit = False  # The driver may be gone by then.


@contextlib.contextmanager
def _unpinned(storage: torch.UntypedStorage) -> Iterator[None]:
    _finalizers.pop(storage)()
    try:
        yield
    finally:
        _pin_storage(storage)


def _forget_after_fork() -> None:
    """A child inherits no pinning, and must not call a driver that its parent started."""
    global _lock
    _lock = threading.RLock()
    _starts.clear()
    _ranges.clear()
    for storage in list(_finalizers):
        unguard_moves(storage)
        _finalizers.pop(storage).detach()


os.register_at_fork(after_in_child=_forget_after_fork)
