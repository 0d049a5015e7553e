"""The accelerator that torch reports, its backend, and how a process is limited to some of its devices."""

import functools
import os
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from rankwise._torch.forking import minds_forks
from rankwise.devices.profile import profile_of_kind

_COUNT = "import torch; print(torch.accelerator.device_count())"


class Accelerator(NamedTuple):
    kind: str
    devices: int

    @property
    def can_be_divided(self) -> bool:
        """If not, the devices are leased whole, since ranks cannot be kept to a part."""
        return bool(profile_of_kind(self.kind).visibility_variables)

    def environment_for(self, indices: Sequence[int]) -> dict[str, str]:
        """The variables that make these devices, and no others, a process's devices 0, 1 and so on."""
        if not self.can_be_divided:
            return {}
        variable = profile_of_kind(self.kind).visibility_variables[0]
        visible = os.environ[variable].split(",") if os.environ.get(variable) else range(self.devices)
        return {variable: ",".join(str(visible[index]).strip() for index in indices)}


def registered_kind() -> str | None:
    """The accelerator that this torch is built or extended for, whether or not the machine has one."""
    device = torch.accelerator.current_accelerator()
    return None if device is None else device.type


@functools.cache
def count_devices(kind: str) -> int:
    """Counts without starting a driver in this process, which would make it unsafe to fork."""
    if kind != registered_kind():
        return 0
    if kind == "cuda" or not minds_forks(kind):
        return int(torch.get_device_module(kind).device_count())  # CUDA asks NVML, not the driver.
    asked = subprocess.run([sys.executable, "-c", _COUNT], capture_output=True, text=True, check=False)
    counted = asked.stdout.split()[-1:] if asked.returncode == 0 else []
    # A new interpreter sees none if the program itself imported the vendor's package.
    return int(counted[0]) if counted not in ([], ["0"]) else torch.accelerator.device_count()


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
