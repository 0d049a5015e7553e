"""What a bug report needs to know about a real device."""

import torch

from rankwise.devices.device import Device
from rankwise.session.drivers.spawn import returned_values, run_on_fresh_ranks
from rankwise.session.job import Job
from rankwise.session.rank.function import FunctionTask
from rankwise.session.supervisor.blame import judge


def describe_hardware(device: Device) -> dict[str, str]:
    """A rank is asked, since the question starts the driver. It may have no answer."""
    if device.kind == "cpu":
        return {}
    result = run_on_fresh_ranks(
        Job(
            FunctionTask.of(_ask, device),
            device,
            1,
            init=False,
            timeout=60,
            sanitize=False,
        )
    )
    if judge(result).failed:
        return {}
    described: dict[str, str] = returned_values(result)[0]
    return described


def _ask(device: Device) -> dict[str, str]:
    module = torch.get_device_module(device.kind)
    described = {"model": f"{device.count} x {module.get_device_name(0)}"}
    if device.is_real and hasattr(module, "nccl"):
        described["nccl"] = ".".join(map(str, module.nccl.version()))
    return described
