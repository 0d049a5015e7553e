"""`virtual-cuda`: the device answers as "cuda" and its backend as "nccl"."""

import subprocess
import sys
from pathlib import Path

import torch

from rankwise._torch.device import cuda_disguise, data_parallel, nccl_disguise
from rankwise._torch.device.custom_device import MakeBackend
from rankwise.support.errors import UsageError
from rankwise.support.files import write_atomically
from rankwise.virtual import state
from rankwise.virtual.cuda import deepspeed, functions, triton
from rankwise.virtual.library import native
from rankwise.virtual.module import device_module

_INSTALL = (
    "install the CPU wheel with `pip install --force-reinstall torch==2.13.0 "
    "--index-url https://download.pytorch.org/whl/cpu`, or use --device virtual"
)
_SELF_TEST = "import sys; sys.path[:] = sys.argv[1:]; import rankwise.virtual.self_test as test; test.main()"
_SELF_TEST_SECONDS = 300


def check_torch_build() -> None:
    vendor = cuda_disguise.built_for()
    if vendor not in (None, "CUDA"):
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
    if cuda_disguise.built_for() == "CUDA":
        cuda_disguise.remove_cuda_bindings()
        native().rankwise_remove_ddp_timer()
    cuda_disguise.replace_cuda_module(
        device_module, functions.replacements() | functions.legacy_tensor_types()
    )
    cuda_disguise.replace_libraries(functions.Runtime(), functions.Nvtx())
    cuda_disguise.replace_cuda_storages(torch.ops.rankwise_virtual.resize_storage)
    for submodule, names in functions.UNSUPPORTED.items():
        cuda_disguise.refuse(submodule, names, state.unsupported)
    cuda_disguise.refuse_missing_bindings(state.unsupported)
    cuda_disguise.refuse_code_generation(device_module.NO_INDUCTOR)
    data_parallel.add_copies()
    nccl_disguise.replace_nccl(make_backend, state.unsupported)
    deepspeed.serve_extensions()
    triton.keep_from_launching()
