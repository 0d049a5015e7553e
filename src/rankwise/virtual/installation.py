"""Joins the native part, the device module and the backend to torch, once for each process."""

import atexit
import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from rankwise._torch.comm import custom_backend, device_trace
from rankwise._torch.device import custom_device, timeouts
from rankwise.devices.accelerator import hide_real_devices, registered_kind
from rankwise.devices.profile import Profile, adopt, virtual_name
from rankwise.support.errors import UsageError
from rankwise.support.frames import after_owners_change, owner_of
from rankwise.support.generated import is_generated
from rankwise.support.units import parse_size
from rankwise.virtual import disguise, faults, kernels, library, state
from rankwise.virtual.compiling import backend as compiling
from rankwise.virtual.module import device_module
from rankwise.virtual.state import MAX_DEVICES

MAX_MEMORY = 2**62
_NEVER = timedelta(days=20)  # More would not fit 32 bits of milliseconds.
_COMPILED = 3  # As `Owner` in native/core/python_stack.h.


def install(
    profile: Profile, devices: int, memory: int | str, *, check: bool = True, fuse: bool = True
) -> None:
    if isinstance(devices, bool) or not isinstance(devices, int) or not 1 <= devices <= MAX_DEVICES:
        raise UsageError(f"the number of virtual devices must be from 1 to {MAX_DEVICES}, not {devices!r}")
    capacity = parse_size(memory)
    if not 0 < capacity <= MAX_MEMORY:
        raise UsageError(f"a virtual device cannot have {memory!r} of memory")
    prepare(profile)
    if library.is_loaded():
        state.configure(devices, capacity)
    else:
        register(profile, devices, capacity)
    library.native().rankwise_exchange_checking(bool(check))
    state.fuses = bool(fuse)


def prepare(profile: Profile) -> None:
    """All that can be done, and can fail, without changing this process."""
    is_name_taken = hasattr(torch, profile.kind) or hasattr(torch.Tensor, profile.kind)
    if profile.is_out_of_tree and is_name_taken and custom_device.custom_device_name() != profile.kind:
        raise UsageError(f"a device cannot be called {profile.kind}, because torch uses that name")
    if library.is_loaded():
        if profile != state.profile:
            names = sorted(map(virtual_name, (profile, state.profile)))
            raise UsageError(f"one process cannot have both {' and '.join(names)}")
        return
    if (taken_by := custom_device.custom_device_name()) != custom_device.UNCLAIMED:
        raise UsageError(f"the virtual device cannot be used beside the out-of-tree device {taken_by}")
    if profile.is_out_of_tree:
        library.build_library()
    else:
        disguise.check_torch_build(profile)
        disguise.check_self_test(library.build_library(), profile)


def register(profile: Profile, devices: int, capacity: int) -> None:
    native = library.load(profile)
    if profile.kind != registered_kind():  # Otherwise it takes the real device's place, and is not beside it.
        hide_real_devices()
    state.profile, state.kind = profile, profile.kind
    adopt(profile)
    state.configure(devices, capacity)
    native.rankwise_register_device()
    native.rankwise_register_hooks()
    native.rankwise_register_operators()
    native.rankwise_register_autocast()
    native.rankwise_register_vccl()
    if profile.is_out_of_tree:
        if not profile.pins_in_place:
            del device_module.host_register, device_module.host_unregister
        custom_device.register_device(profile.kind, device_module)
        dist.Backend.register_backend(profile.backend, _make_backend, devices=[profile.kind])
        custom_device.make_default_in_groups(profile.kind)
        custom_backend.introduce(profile.kind, profile.backend)
        timeouts.add_methods(profile.backend, torch.ops.rankwise_virtual.extend_timeout)
        timeouts.reach_out_of_tree(profile.kind, profile.backend)
        device_trace.offer_trace(device_module)
    else:
        disguise.put_on(profile, _make_backend)
    device_trace.offer_unobserved(native.rankwise_exchange_unobserved)
    kernels.register(profile)
    compiling.register()
    if profile.splits_groups:
        custom_device.allow_splitting(profile.backend)
    # Saving reads a storage without any operator, but first asks each tagger where the storage is.
    torch.serialization.register_package(1, _check_saved_storage, lambda storage, location: None)
    native.rankwise_set_owner_of_file(_OWNER_OF_FILE)
    after_owners_change.append(native.rankwise_forget_owners)
    native.rankwise_set_fault_handler(faults.HANDLER)
    atexit.register(_stop_calling_python)


def _stop_calling_python() -> None:
    library.native().rankwise_set_owner_of_file(None)
    library.native().rankwise_set_fault_handler(None)


def _owner_of_file(filename: bytes) -> int:
    path = os.fsdecode(filename)
    return _COMPILED if is_generated(path) else owner_of(path).value


_OWNER_OF_FILE = library.OwnerOfFile(_owner_of_file)


def _check_saved_storage(storage: object) -> None:
    if isinstance(storage, torch.UntypedStorage) and storage.device.type == "cpu":
        library.native().rankwise_check_storage_read(custom_device.storage_address(storage))


def _make_backend(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    if not state.profile.has_watchdog:
        timeout = _NEVER
    global_rank = dist.get_rank() if dist.is_initialized() else rank

    def add_vccl(group: Any) -> None:
        torch.ops.rankwise_virtual.add_vccl_to_group(group, global_rank)

    return custom_device.wrap_gloo(store, rank, size, timeout, state.kind, add_vccl)
