"""The private calls with which an out-of-tree accelerator and its backend join torch."""

import functools
import os
import sys
from collections.abc import Callable
from datetime import timedelta
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from rankwise._torch.patching import patch_on_import, wrap_method

UNCLAIMED = "privateuseone"

MakeBackend = Callable[[dist.Store, int, int, timedelta], Any]


def custom_device_name() -> str:
    """Who has torch's one slot for an out-of-tree device."""
    return torch._C._get_privateuse1_backend_name()


def register_device(name: str, module: ModuleType) -> None:
    torch.utils.rename_privateuse1_backend(name)
    torch._register_device_module(name, module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    forget_accelerator()
    # Importing that module registers the backend anew.
    _add_to_fake_backend(name)
    patch_on_import("torch.testing._internal.distributed.fake_pg", lambda module: _add_to_fake_backend(name))


def _add_to_fake_backend(device_type: str) -> None:
    """The fake backend needs nothing of a device, but is registered only for those that torch ships."""
    served = dist.Backend.backend_capability.get("fake")
    if served is not None and device_type not in served:
        dist.Backend.backend_capability["fake"] = [*served, device_type]


def forget_accelerator() -> None:
    """Drop what torch has remembered of a machine with no accelerator."""
    getattr(torch.get_device_module, "cache_clear", bool)()
    if checkpoint := sys.modules.get("torch.utils.checkpoint"):
        defaults = checkpoint.DefaultDeviceType
        if defaults._default_device_type == "cpu":
            defaults._default_device_type = None


def storage_address(storage: torch.UntypedStorage) -> int:
    """The address of the C++ object, not of its data."""
    return int(storage._cdata)


def make_default_in_groups(device_type: str) -> None:
    """A group's backend for this device is its default, as NCCL is. Torch picks one that the group lacks."""

    def registers(original: Any) -> Any:
        def method(self: Any, device: torch.device, backend_type: Any, backend: Any = None) -> None:
            original(self, device, backend_type, backend)
            if device.type == device_type:
                self._set_default_backend(backend_type)

        return method

    wrap_method(dist.ProcessGroup, "_register_backend", registers)


def allow_splitting(backend_name: str) -> None:
    """`split_group`, which a mesh uses once a device is bound, expects things that only NCCL has."""
    backend: Any = torch._C._distributed_c10d.Backend
    if not hasattr(backend, "perform_nocolor_split"):
        backend.perform_nocolor_split = lambda self, device: None
    if not hasattr(backend, "options"):
        backend.options = property(functools.partial(_options_for_split, backend_name))
    options: Any = dist.ProcessGroupGloo._Options  # type: ignore[attr-defined]
    if not hasattr(options, "__deepcopy__"):
        options.__deepcopy__ = _copy_gloo_options


def _options_for_split(backend_name: str, backend: Any) -> Any:
    if backend.name() != backend_name:
        raise AttributeError("options")
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    interfaces = [name for name in os.environ.get("GLOO_SOCKET_IFNAME", "").split(",") if name]
    options._devices = [gloo.create_device(interface=name) for name in interfaces] or [
        gloo.create_default_device()
    ]
    return options


def _copy_gloo_options(options: Any, memo: object) -> Any:
    copy = type(options)()
    for name in ("_devices", "_threads", "_timeout", "global_ranks_in_group", "group_name"):
        setattr(copy, name, getattr(options, name))
    return copy


def wrap_gloo(
    store: dist.Store, rank: int, size: int, timeout: timedelta, device: str, wrap: Callable[[Any], None]
) -> Any:
    """The backend that `wrap` adds, for `device`, to a boxed group that has a new gloo backend."""
    gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
    # Splitting indexes this list without a check.
    gloo.options.global_ranks_in_group = list(range(size))
    carrier = dist.ProcessGroup(store, rank, size)
    carrier._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, gloo)
    wrap(carrier.boxed())
    return carrier._get_backend(torch.device(device))


def can_swap_data(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether `first.data = second` is safe: both are ordinary tensors, or both are Python subclasses."""
    python = torch._C.DispatchKey.Python
    return torch._C._dispatch_keys(first).has(python) == torch._C._dispatch_keys(second).has(python)
