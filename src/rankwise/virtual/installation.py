"""Joins the native part, the device module and the backend to torch, once for each process."""

import atexit
import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from rankwise._torch import custom_device
from rankwise.records.errors import UsageError
from rankwise.records.frames import Owner, owner_of
from rankwise.records.units import parse_size
from rankwise.virtual import device_module, faults, kernels, library, state

MAX_DEVICES = 127
MAX_MEMORY = 2**62
_OWNERS = (Owner.USER, Owner.LIBRARY, Owner.MACHINERY)


def install(devices: int, memory: int | str, *, check: bool) -> None:
    if isinstance(devices, bool) or not isinstance(devices, int) or not 1 <= devices <= MAX_DEVICES:
        raise UsageError(f"the number of virtual devices must be from 1 to {MAX_DEVICES}, not {devices!r}")
    capacity = parse_size(memory)
    if not 0 < capacity <= MAX_MEMORY:
        raise UsageError(f"a virtual device cannot have {memory!r} of memory")
    if library.is_loaded():
        state.configure(devices, capacity)
    else:
        check_installable()
        library.load(as_cuda=False)
        state.configure(devices, capacity)
        _register()
    library.native().rankwise_exchange_checking(bool(check))


def check_installable() -> None:
    taken_by = custom_device.custom_device_name()
    if taken_by != custom_device.UNCLAIMED and not library.is_loaded():
        raise UsageError(f"torch has room for one out-of-tree device, and {taken_by} has it")


def _register() -> None:
    native = library.native()
    custom_device.register_device(state.kind, device_module)
    native.rankwise_register_device()
    native.rankwise_register_hooks()
    native.rankwise_register_operators()
    native.rankwise_register_autocast()
    native.rankwise_register_vccl()
    kernels.register("PrivateUse1")
    custom_device.register_backend("vccl", state.kind, _make_backend)
    # Saving reads a storage without any operator, but first asks each tagger where the storage is.
    torch.serialization.register_package(1, _check_saved_storage, lambda storage, location: None)
    native.rankwise_set_owner_of_file(_owner_of_file)
    native.rankwise_set_fault_handler(faults.on_fault)
    atexit.register(_stop_calling_python)


def _stop_calling_python() -> None:
    library.native().rankwise_set_owner_of_file(None)
    library.native().rankwise_set_fault_handler(None)


@library.OwnerOfFile
def _owner_of_file(filename: bytes) -> int:
    return _OWNERS.index(owner_of(os.fsdecode(filename)))


def _check_saved_storage(storage: torch.UntypedStorage) -> None:
    if isinstance(storage, torch.UntypedStorage) and storage.device.type == "cpu":
        library.native().rankwise_check_storage_read(custom_device.storage_address(storage))


def _make_backend(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    global_rank = dist.get_rank() if dist.is_initialized() else rank

    def add_vccl(group: Any) -> None:
        torch.ops.rankwise_virtual.add_vccl_to_group(group, global_rank)

    return custom_device.wrap_gloo(store, rank, size, timeout, state.kind, add_vccl)
