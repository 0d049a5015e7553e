"""The private calls with which an out-of-tree accelerator and its backend join torch."""

import sys
from collections.abc import Callable
from datetime import timedelta
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

UNCLAIMED = "privateuseone"


def custom_device_name() -> str:
    """Who has torch's one slot for an out-of-tree device."""
    return torch._C._get_privateuse1_backend_name()


def register_device(name: str, module: ModuleType) -> None:
    torch.utils.rename_privateuse1_backend(name)
    torch._register_device_module(name, module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    forget_accelerator()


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


def register_backend(name: str, device: str, make: Callable[[dist.Store, int, int, timedelta], Any]) -> None:
    dist.Backend.register_backend(name, make, devices=[device])


def wrap_gloo(
    store: dist.Store, rank: int, size: int, timeout: timedelta, device: str, wrap: Callable[[Any], None]
) -> Any:
    """The backend that `wrap` adds, for `device`, to a boxed group that has a new gloo backend."""
    gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
    carrier = dist.ProcessGroup(store, rank, size)
    carrier._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, gloo)
    wrap(carrier.boxed())
    return carrier._get_backend(torch.device(device))


def can_swap_data(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether `first.data = second` is safe: both are ordinary tensors, or both are Python subclasses."""
    python = torch._C.DispatchKey.Python
    return torch._C._dispatch_keys(first).has(python) == torch._C._dispatch_keys(second).has(python)
