"""What a build of torch has for CUDA alone. `disguise.py` has the part that vendors share."""

import functools
from types import ModuleType

import torch
import torch.distributed as dist

BINDINGS = ("_cuda_", "_nccl_", "_cudnn_")
"""How the names of its functions in torch._C begin."""

_CUDA_VERSION = "12.8"


def remove_cuda_bindings() -> None:
    """Makes a build for CUDA look like one without, so that nothing asks for a driver."""
    stubbed_in_every_build = ("_cuda_CUDAAllocator", "_cuda_isCurrentStreamCapturing")
    for name in list(vars(torch._C)):
        if name.startswith(BINDINGS) and name not in stubbed_in_every_build and not name.endswith("Pool"):
            delattr(torch._C, name)
    vars(torch._C).update(_has_cuda=False, _has_cudnn=False, _has_cusparselt=False)


def add_bindings(module: ModuleType) -> None:
    """What torch and libraries ask of a build for CUDA, beside the functions of torch.cuda."""
    torch.version.cuda = torch.version.cuda or _CUDA_VERSION
    private = {
        "_cuda_setDevice": module.set_device,
        "_cuda_getDevice": module.current_device,
        "_cuda_clearCublasWorkspaces": lambda: None,
        "_cuda_emptyCache": module.empty_cache,
        "_cuda_getDeviceCount": module.device_count,
        "_cuda_hasPrimaryContext": lambda index: module.is_initialized(),
        "_cuda_setStream": lambda **identity: module.set_stream(module.Stream(**identity)),
        "_cuda_sleep": module._sleep,
        "_cuda_synchronize": module.synchronize,
        "_cuda_isHistoryEnabled": module.memory._is_history_enabled,
        "_cuda_attach_out_of_memory_observer": module.memory._attach_out_of_memory_observer,
    }
    # Dynamo refuses one function under two names for which it has different rules.
    vars(torch._C).update({name: functools.partial(function) for name, function in private.items()})


def replace_libraries(runtime: object, nvtx: object) -> None:
    vars(torch.cuda)["_cudart"] = runtime
    vars(torch.cuda.profiler)["cudart"] = torch.cuda.cudart
    vars(torch.cuda.nvtx)["_nvtx"] = nvtx


def forget_cuda() -> None:
    """For a build for CUDA whose place another vendor takes."""
    torch.version.cuda = None
    vars(dist.distributed_c10d)["_NCCL_AVAILABLE"] = False
    vars(torch.cuda)["_cudart"] = None
