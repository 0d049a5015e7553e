"""Sends a staged copy to another process with one descriptor, however many tensors it has.

Torch would move each storage to a shared file of its own, and would drop the conjugate and negative bits,
quantization and attributes. Tensors that are not staged are still sent torch's way.
"""

import functools
import os
import pickle
import weakref
from multiprocessing import context, reduction
from typing import Any

import torch

from rankwise._torch.memory.host_memory import send_with
from rankwise._torch.tensors.parts import view_of
from rankwise.staging.arena import Lease, lease_at, mapped_arena, shared_arena


@functools.cache
def install() -> None:
    send_with(torch.Tensor, _reduce_tensor)
    send_with(torch.UntypedStorage, _reduce_storage)
    reduction.register(Lease, _reduce_lease)


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    if not (tensor.is_cpu and tensor.layout == torch.strided and _lease_of(tensor.untyped_storage())):
        return None
    if tensor.is_quantized:
        return tensor.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
    arguments = tensor.untyped_storage(), tensor.dtype, geometry, tensor.is_conj(), tensor.is_neg()
    return view_of, arguments, vars(tensor) or None, None, None, _set_attributes


def _set_attributes(tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


def _reduce_storage(storage: torch.UntypedStorage) -> Any:
    if (lease := _lease_of(storage)) is None:
        return None
    return Lease.storage, (lease, storage.data_ptr() - lease.arena.address, storage.nbytes())


def _lease_of(storage: torch.UntypedStorage) -> Lease | None:
    return lease_at(storage.data_ptr()) if storage.device.type == "cpu" else None


def _reduce_lease(lease: Lease) -> Any:
    """Pickle calls this once for each message."""
    arena = lease.arena
    if not lease.is_shared:
        arena = shared_arena(arena.size)
        arena.memory[:] = lease.arena.memory
    descriptor = arena.open_for_another_process()
    handle = reduction.DupFd(descriptor)
    if (starting := context.get_spawning_popen()) is None:
        os.close(descriptor)
    else:  # A process that is being started inherits the descriptor itself, and later.
        weakref.finalize(starting, os.close, descriptor)
    return _receive_lease, (handle,)


def _receive_lease(handle: Any) -> Lease:
    install()
    descriptor = handle.detach()
    try:
        return mapped_arena(descriptor).lend()
    finally:
        os.close(descriptor)
