"""The accelerator that torch reports, its backend, and how a process is limited to some of its devices."""

import functools
import os
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from rankwise._torch.forking import accelerator_has_started, minds_forks
from rankwise.devices.pinning import level_zero
from rankwise.devices.profile import CUDA, ROCM, Profile, profile_of_kind

_COUNT = "import torch; print(torch.accelerator.device_count())"
_START_DRIVER = "import sys, torch; torch.get_device_module(sys.argv[1]).init()"


class Accelerator(NamedTuple):
    kind: str
    devices: int

    @property
    def can_be_divided(self) -> bool:
        """If not, the devices are leased whole, since ranks cannot be kept to a part."""
        profile = _real_profile(self.kind)
        # The variable counts an integrated GPU that torch leaves out, and then their numbers do not agree.
        if profile.uses_level_zero and _level_zero_gpus() != self.devices:
            return False
        return bool(profile.visibility_variables)

    def environment_for(self, indices: Sequence[int]) -> dict[str, str]:
        """The variables that make these devices, and no others, a process's devices 0, 1 and so on."""
        if not self.can_be_divided:
            return {}
        variables = _real_profile(self.kind).visibility_variables
        given = [os.environ[variable] for variable in variables if os.environ.get(variable)]
        visible = given[0].split(",") if given else range(self.devices)
        return dict.fromkeys(variables, ",".join(str(visible[index]).strip() for index in indices))


def _real_profile(kind: str) -> Profile:
    if kind == CUDA.kind and torch.version.hip:
        return ROCM
    return profile_of_kind(kind)


@functools.cache
def _level_zero_gpus() -> int | None:
    asked = _ask_python("-I", level_zero.__file__)
    return int(asked.stdout.split()[-1]) if asked.returncode == 0 else None


def _ask_python(*arguments: str) -> "subprocess.CompletedProcess[str]":
    """Starting a driver in this process would make it unsafe to fork."""
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=False)


def registered_kind() -> str | None:
    """The accelerator that this torch is built or extended for, whether or not the machine has one."""
    device = torch.accelerator.current_accelerator()
    return None if device is None else device.type


@functools.cache
def count_devices(kind: str) -> int:
    """Counts without starting a driver in this process."""
    if kind != registered_kind():
        return 0
    if kind == "cuda" or not minds_forks(kind):
        return int(torch.get_device_module(kind).device_count())  # CUDA asks NVML, not the driver.
    asked = _ask_python("-c", _COUNT)
    counted = asked.stdout.split()[-1:] if asked.returncode == 0 else []
    # A new interpreter sees none if the program itself imported the vendor's package.
    return int(counted[0]) if counted not in ([], ["0"]) else torch.accelerator.device_count()


@functools.cache
def driver_fault(kind: str) -> str | None:
    """Why the driver does not start. Devices are counted without it, also where it is too old for torch."""
    if profile_of_kind(kind).is_out_of_tree or accelerator_has_started():
        return None
    asked = _ask_python("-c", _START_DRIVER, kind)
    if asked.returncode == 0:
        return None
    return asked.stderr.strip().rpartition("\n")[2] or f"exit status {asked.returncode}"


def hide_real_devices() -> None:
    """From this process and its children. Autograd serves one accelerator, and fails on a second one."""
    kind = registered_kind()
    if kind is not None:
        os.environ.update(_real_profile(kind).hiding_variables)


def serves(backend: str, kind: str) -> bool:
    """Not so for mps, whose default backend is gloo."""
    return kind in dist.Backend.backend_capability.get(backend, [kind])


def backend_for(kind: str) -> str | None:
    """The device's communication backend, if this torch has it."""
    try:
        backend = dist.get_default_backend_for_device(kind)
    except (ValueError, RuntimeError):
        return None
    return backend if dist.is_backend_available(backend) else None


def is_device_kind(name: str) -> bool:
    if profile_of_kind(name).visibility_variables:
        return True
    try:
        return torch.device(name).type == name
    except RuntimeError:
        return False
