"""`virtual-cuda` and `virtual-xpu`: the device and its backend answer to the names of a vendor of torch's."""

import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import torch

from rankwise._torch.device import cuda_disguise, disguise
from rankwise._torch.device.custom_device import MakeBackend
from rankwise.devices.profile import CUDA, XPU, Profile, virtual_name
from rankwise.support.errors import UsageError
from rankwise.support.files import write_atomically
from rankwise.virtual import state
from rankwise.virtual.cuda import vendor as cuda
from rankwise.virtual.library import native
from rankwise.virtual.module import device_module, vendor_functions
from rankwise.virtual.xpu import vendor as xpu

_INSTALL = (
    "install the CPU wheel with `pip install --force-reinstall torch==2.13.0 "
    "--index-url https://download.pytorch.org/whl/cpu`, or use --device virtual"
)
_SELF_TEST = "import sys; sys.path[:] = sys.argv[2:]; import rankwise.virtual.self_test as test; test.main()"
_SELF_TEST_SECONDS = 300


class _Vendor(Protocol):
    """A module with what only one vendor has."""

    @property
    def BINDINGS(self) -> tuple[str, ...]: ...

    @property
    def UNSUPPORTED(self) -> Mapping[str, tuple[str, ...]]: ...

    def replacements(self) -> dict[str, Any]:
        """For functions and classes of its module, such as torch.cuda."""

    def add_the_rest(self, make_backend: MakeBackend) -> None:
        """Its backend and its libraries."""


_VENDORS: dict[str, _Vendor] = {CUDA.kind: cuda, XPU.kind: xpu}


def check_torch_build(profile: Profile) -> None:
    vendor = disguise.built_for()
    if vendor not in (None, "CUDA"):
        raise UsageError(
            f"{virtual_name(profile)} cannot take the place of the {vendor} in torch {torch.__version__}; "
            f"{_INSTALL}"
        )


def check_self_test(library: Path, profile: Profile) -> None:
    """The disguise rests on torch's insides, so each build must pass once, in a process of its own."""
    receipt = library.with_suffix(f".{profile.kind}-tested")
    if receipt.exists():
        return
    command = [sys.executable, "-c", _SELF_TEST, profile.kind, *sys.path]
    try:
        ran = subprocess.run(command, capture_output=True, text=True, timeout=_SELF_TEST_SECONDS, check=False)
        last_words = ran.stderr.strip().rpartition("\n")[2] or f"exit status {ran.returncode}"
        cause = None if ran.returncode == 0 and ran.stdout.endswith("passed\n") else last_words
    except subprocess.TimeoutExpired:
        cause = "it did not finish"
    if cause:
        raise UsageError(
            f"{virtual_name(profile)} failed its self-test on torch {torch.__version__} ({cause}); {_INSTALL}"
        )
    write_atomically(receipt, b"")


def put_on(profile: Profile, make_backend: MakeBackend) -> None:
    vendor = _VENDORS[profile.kind]
    if disguise.built_for() == "CUDA":
        cuda_disguise.remove_cuda_bindings()
        native().rankwise_remove_ddp_timer()
    functions = vendor_functions.replacements() | vendor.replacements()
    disguise.replace_module(profile.kind, device_module, functions)
    disguise.replace_storages(profile.kind, torch.ops.rankwise_virtual.resize_storage)
    for module, names in vendor.UNSUPPORTED.items():
        disguise.refuse(module, names, state.unsupported)
    disguise.refuse_missing_bindings(vendor.BINDINGS, state.unsupported)
    vendor.add_the_rest(make_backend)
