"""`virtual-cuda`: the device answers as "cuda" and its backend as "nccl"."""

import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch

from rankwise._torch.device import cuda_disguise
from rankwise._torch.device.custom_device import MakeBackend
from rankwise.support.errors import UsageError
from rankwise.support.files import write_atomically
from rankwise.virtual import state
from rankwise.virtual.module import device_module, memory
from rankwise.virtual.state import DeviceLike

_INSTALL = (
    "install the CPU wheel of torch 2.13 (pytorch.org/get-started has the command), or use --device virtual"
)
_SELF_TEST = "import sys; sys.path[:] = sys.argv[1:]; import rankwise.virtual.self_test as test; test.main()"
_SELF_TEST_SECONDS = 300
# cudaError_t
_ALREADY_REGISTERED, _NOT_REGISTERED = 712, 713


class DeviceProperties(NamedTuple):
    """Those of an Ampere card, the oldest on which libraries switch bfloat16 on."""

    name: str
    total_memory: int
    major: int = 8
    minor: int = 0
    multi_processor_count: int = 1
    gcnArchName: str = ""


class Runtime:
    """The part of `torch.cuda.cudart()` that pins memory."""

    @staticmethod
    def cudaHostRegister(address: int, size: int, flags: int) -> int:
        try:
            memory.host_register(address, size)
        except RuntimeError:
            return _ALREADY_REGISTERED
        return 0

    @staticmethod
    def cudaHostUnregister(address: int) -> int:
        try:
            memory.host_unregister(address)
        except RuntimeError:
            return _NOT_REGISTERED
        return 0


def check_torch_build() -> None:
    if vendor := cuda_disguise.built_for():
        raise UsageError(
            f"virtual-cuda cannot take the place of the {vendor} in torch {torch.__version__}; {_INSTALL}"
        )


def check_self_test(library: Path) -> None:
    """The disguise rests on torch's insides, so each build must pass once, in a process of its own."""
    receipt = library.with_suffix(".tested")
    if receipt.exists():
        return
    command = [sys.executable, "-c", _SELF_TEST, *sys.path]
    try:
        ran = subprocess.run(command, capture_output=True, text=True, timeout=_SELF_TEST_SECONDS, check=False)
        last_words = ran.stderr.strip().rpartition("\n")[2] or f"exit status {ran.returncode}"
        cause = None if ran.returncode == 0 and ran.stdout.endswith("passed\n") else last_words
    except subprocess.TimeoutExpired:
        cause = "it did not finish"
    if cause:
        raise UsageError(
            f"virtual-cuda failed its self-test on torch {torch.__version__} ({cause}); {_INSTALL}"
        )
    write_atomically(receipt, b"")


def put_on(make_backend: MakeBackend) -> None:
    extras = {
        "can_device_access_peer": lambda device, peer_device: (
            state.index_of(device) != state.index_of(peer_device)
        ),
        "check_error": _check_error,
        "cudart": Runtime,
        "get_device_capability": lambda device=None: _properties(device)[2:4],
        "get_device_properties": _properties,
        "ipc_collect": lambda: None,
        "reset_max_memory_allocated": memory.reset_peak_memory_stats,
    }
    cuda_disguise.replace_cuda_module(device_module, extras)
    cuda_disguise.replace_cuda_storages(torch.ops.rankwise_virtual.resize_storage)
    cuda_disguise.replace_nccl(make_backend)


def _properties(device: DeviceLike = None) -> DeviceProperties:
    return DeviceProperties(*device_module.get_device_properties(device))


def _check_error(code: int) -> None:
    if code:
        raise RuntimeError(f"CUDA error {code}")
