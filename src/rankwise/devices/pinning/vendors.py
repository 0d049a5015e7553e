"""Each vendor's call for pinning a range of host memory."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import torch

from rankwise._torch.memory.host_memory import torch_pin_helper
from rankwise.devices.pinning import level_zero
from rankwise.devices.profile import profile_of_kind

_CUDA_HOST_REGISTER_PORTABLE = 1


class PinError(RuntimeError):
    """Host memory could not be pinned or unpinned."""


class Registrar(NamedTuple):
    register: Callable[[int, int], object]
    """Takes an address and a size in bytes, and raises if it fails."""
    unregister: Callable[[int], object]
    seen_by_torch: bool = True
    """Whether `Tensor.is_pinned()` is true afterwards."""


def find_registrar() -> Registrar:
    """The present accelerator's calls. A `PinError` says why there are none."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        raise PinError("cannot pin memory: torch reports no accelerator")
    module = torch.get_device_module(accelerator)
    if hasattr(module, "host_register") and hasattr(module, "host_unregister"):
        return Registrar(module.host_register, module.host_unregister)
    if hasattr(module, "cudart"):
        return Registrar(_cuda_register, _cuda_unregister)
    if helper := torch_pin_helper(module):
        return Registrar(*helper, seen_by_torch=False)
    if profile_of_kind(accelerator.type).uses_level_zero:
        try:
            drivers = level_zero.load()
        except OSError as error:
            raise PinError(f"cannot pin memory in place on {accelerator.type}: {error}") from error
        return Registrar(drivers.register, drivers.unregister, seen_by_torch=False)
    raise PinError(
        f"cannot pin memory in place on {accelerator.type}: "
        f"torch.{accelerator.type} has no host_register(address, size) and host_unregister(address)"
    )


def _cuda_register(address: int, size: int) -> None:
    _check_cuda(torch.cuda.cudart().cudaHostRegister(address, size, _CUDA_HOST_REGISTER_PORTABLE))


def _cuda_unregister(address: int) -> None:
    _check_cuda(torch.cuda.cudart().cudaHostUnregister(address))


def _check_cuda(status: int) -> None:
    if int(status) == 0:
        return
    # CUDA keeps the error for the next kernel launch to find. Let that launch be ours, not the user's.
    with contextlib.suppress(RuntimeError):
        torch.ones(1, device=torch.accelerator.current_accelerator())
    raise RuntimeError(f"CUDA error {int(status)}: {torch.cuda.cudart().cudaGetErrorString(status)}")
