"""XPU's part of the disguise."""

import uuid
from typing import Any, NamedTuple

import torch

from rankwise._torch.device import backend_disguise, cuda_disguise
from rankwise._torch.device.custom_device import MakeBackend
from rankwise.devices.pinning import level_zero
from rankwise.virtual import library, state
from rankwise.virtual.module import device_module
from rankwise.virtual.state import DeviceLike

BINDINGS = ("_xpu_",)
UNSUPPORTED = {
    "torch.xpu": (
        *("XPUGraph", "graph", "graph_pool_handle", "make_graphed_callables", "get_stream_from_external"),
        *("XPUPluggableAllocator", "change_current_allocator", "MemPool", "use_mem_pool"),
        *("clock_rate", "memory_usage", "power_draw", "temperature", "utilization", "list_gpu_processes"),
    ),
}
"""By module. They need real hardware, or XPU's own allocator."""

_ONEAPI_VERSION = "20250300"


class DeviceProperties(NamedTuple):
    """The numbers are those of one stack of a Data Center GPU Max 1550."""

    name: str
    total_memory: int
    uuid: str
    has_fp64: bool
    type: str = "gpu"
    vendor: str = "Rankwise"
    platform_name: str = "virtual"
    driver_version: str = "0"
    version: str = "0"
    device_id: int = 0
    architecture: int = 0
    is_integrated_gpu: bool = False
    max_compute_units: int = 512
    gpu_eu_count: int = 512
    gpu_subslice_count: int = 64
    max_work_group_size: int = 1024
    max_num_sub_groups: int = 64
    sub_group_sizes: tuple[int, ...] = (16, 32)
    local_mem_size: int = 128 * 2**10
    last_level_cache_size: int = 192 * 2**20
    memory_clock_rate: int = 3200
    memory_bus_width: int = 64
    has_fp16: bool = True
    has_atomic64: bool = True
    has_bfloat16_conversions: bool = True
    has_subgroup_2d_block_io: bool = True
    has_subgroup_matrix_multiply_accumulate: bool = True
    has_subgroup_matrix_multiply_accumulate_tensor_float32: bool = False


def replacements() -> dict[str, Any]:
    return {
        "get_arch_list": lambda: ["pvc"],
        "get_device_capability": lambda device=None: _properties(device)._asdict(),
        "get_device_properties": _properties,
        "is_tf32_supported": lambda: False,
    }


def add_the_rest(make_backend: MakeBackend) -> None:
    cuda_disguise.forget_cuda()
    vars(torch.version)["xpu"] = _ONEAPI_VERSION
    backend_disguise.replace_backend("xccl", make_backend, {}, {})
    stream: Any = device_module.Stream
    stream.sycl_queue = stream.cuda_stream
    del stream.cuda_stream
    level_zero.use_loader(str(library.build_library()))


def _properties(device: DeviceLike = None) -> DeviceProperties:
    index = state.index_of(device)
    name, total_memory = device_module.get_device_properties(index)
    has_fp64 = "float64" not in state.profile.missing_dtypes
    return DeviceProperties(name, total_memory, str(uuid.UUID(int=index)), has_fp64)
