"""CUDA's part of the disguise."""

from typing import Any

import torch

from rankwise._torch.device import cuda_disguise, data_parallel, gloo_refusal, nccl_disguise, timeouts
from rankwise._torch.device.custom_device import MakeBackend
from rankwise.virtual import state
from rankwise.virtual.cuda import deepspeed, functions
from rankwise.virtual.module import device_module

BINDINGS = cuda_disguise.BINDINGS
UNSUPPORTED = functions.UNSUPPORTED


def replacements() -> dict[str, Any]:
    return functions.replacements() | functions.legacy_tensor_types()


def add_the_rest(make_backend: MakeBackend) -> None:
    cuda_disguise.add_bindings(device_module)
    cuda_disguise.replace_libraries(functions.Runtime(), functions.Nvtx())
    data_parallel.add_copies()
    nccl_disguise.replace_nccl(make_backend, state.unsupported)
    timeouts.add_methods(state.profile.backend, torch.ops.rankwise_virtual.extend_timeout)
    gloo_refusal.refuse_when_gloo_serves_cuda(state.unsupported)
    deepspeed.serve_extensions()
