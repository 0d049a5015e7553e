"""What torch's own table of operators, which every wheel ships, says about CUDA's kernels."""

import contextlib
from pathlib import Path

import torch

from rankwise._native.build import cache_folder
from rankwise.support.errors import UsageError
from rankwise.support.files import write_atomically


def device_checked_operators() -> list[str]:
    """The operators, such as `aten::clamp.Tensor`, for which CUDA wants every tensor on one device.

    The others may take a 0-dim host tensor. Reading the table takes a second, so the answer is kept.
    """
    kept = cache_folder() / f"device-checks-{torch.__version__}-{torch.version.git_version}.txt"
    if kept.is_file():
        return kept.read_text(encoding="utf-8").split()
    names = _read_table()
    with contextlib.suppress(UsageError):  # A cache may be restored read-only.
        write_atomically(kept, "\n".join(names).encode())
    return names


def _read_table() -> list[str]:
    """torchgen puts the check into each CUDA kernel whose entry lacks `device_check: NoCheck`."""
    import torchgen
    from torchgen.gen import parse_native_yaml
    from torchgen.model import DeviceCheckType, DispatchKey

    folder = Path(torchgen.__file__).parent / "packaged/ATen/native"
    table = parse_native_yaml(str(folder / "native_functions.yaml"), str(folder / "tags.yaml"))
    cuda_kernels = table.backend_indices[DispatchKey.CUDA].index
    names = []
    for entry in table.native_functions:
        has_kernel = entry.func.name in cuda_kernels or entry.structured_delegate in cuda_kernels
        if has_kernel and entry.device_check is not DeviceCheckType.NoCheck:
            names.append(f"aten::{entry.func.name}")
    return names
