"""The part of `torch.cuda` that other device modules lack."""

import contextlib
import enum
import itertools
import uuid
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from rankwise.virtual import state
from rankwise.virtual.module import device_module, memory
from rankwise.virtual.state import DeviceLike

UNSUPPORTED = {
    "torch.cuda": (
        *("CUDAGraph", "graph", "graph_pool_handle", "make_graphed_callables", "GreenContext"),
        *("CUDAPluggableAllocator", "change_current_allocator", "MemPool", "use_mem_pool"),
        *("caching_allocator_alloc", "caching_allocator_delete"),
        *("ExternalStream", "get_stream_from_external", "current_blas_handle", "current_solver_handle"),
        *("clock_rate", "memory_usage", "power_draw", "temperature", "utilization", "list_gpu_processes"),
        *("host_memory_stats", "host_memory_stats_as_nested_dict"),
    ),
    "torch.cuda.nccl": (
        *("all_gather", "all_reduce", "broadcast", "init_rank", "reduce", "reduce_scatter", "unique_id"),
    ),
    "torch.cuda.jiterator": ("_create_jit_fn", "_create_multi_output_jit_fn"),
    "torch.cuda.gds": ("GdsFile", "gds_deregister_buffer", "gds_register_buffer"),
}
"""By module. They need real hardware, or CUDA's own allocator."""


class DeviceProperties(NamedTuple):
    """Those of an A100, the oldest card on which libraries switch bfloat16 on."""

    name: str
    total_memory: int
    major: int = 8
    minor: int = 0
    multi_processor_count: int = 108
    gcnArchName: str = ""
    uuid: str = ""
    pci_bus_id: int = 0
    pci_device_id: int = 0
    pci_domain_id: int = 0
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    warp_size: int = 32
    max_threads_per_block: int = 1024
    max_threads_per_multi_processor: int = 2048
    regs_per_multiprocessor: int = 65536
    L2_cache_size: int = 40 * 2**20
    shared_memory_per_block: int = 48 * 2**10
    shared_memory_per_block_optin: int = 163 * 2**10
    shared_memory_per_multiprocessor: int = 164 * 2**10
    clock_rate: int = 1_410_000
    memory_clock_rate: int = 1_215_000
    memory_bus_width: int = 5120


class Runtime:
    """`torch.cuda.cudart()`."""

    class cudaError(enum.IntEnum):
        success = 0
        host_memory_already_registered = 712
        host_memory_not_registered = 713

    @classmethod
    def cudaHostRegister(cls, address: int, size: int, flags: int) -> int:
        try:
            memory.host_register(address, size)
        except RuntimeError:
            return cls.cudaError.host_memory_already_registered
        return cls.cudaError.success

    @classmethod
    def cudaHostUnregister(cls, address: int) -> int:
        try:
            memory.host_unregister(address)
        except RuntimeError:
            return cls.cudaError.host_memory_not_registered
        return cls.cudaError.success

    @classmethod
    def cudaGetErrorString(cls, code: int) -> str:
        return f"CUDA error: {cls.cudaError(code).name.replace('_', ' ')}"

    @classmethod
    def cudaProfilerStart(cls) -> int:
        return cls.cudaError.success

    cudaProfilerStop = cudaProfilerStart
    cudaMemGetInfo = staticmethod(memory.mem_get_info)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(state.unsupported(f"torch.cuda.cudart().{name}"))


class Nvtx:
    """Marks for a profiler. As on a GPU with no profiler attached, they go nowhere."""

    def __init__(self) -> None:
        self._depth = 0
        self._ids = itertools.count(1)

    def rangePushA(self, message: str) -> int:
        self._depth += 1
        return self._depth - 1

    def rangePop(self) -> int:
        if self._depth == 0:
            return -1
        self._depth -= 1
        return self._depth

    def rangeStartA(self, message: str, stream: int = 0) -> int:
        return next(self._ids)

    def markA(self, *arguments: object) -> None:
        pass

    deviceRangeStart = rangeStartA
    rangeEnd = deviceRangeEnd = markA


def replacements() -> dict[str, Any]:
    return {
        "caching_allocator_disabled": _without_cache,
        "caching_allocator_enable": lambda value=True: None,
        "cudart": Runtime,
        "get_allocator_backend": lambda: "native",
        "get_arch_list": lambda: ["sm_80"],
        "get_device_capability": lambda device=None: _properties(device)[2:4],
        "get_device_properties": _properties,
        "get_sync_debug_mode": lambda: 0,
        "ipc_collect": lambda: None,
        "reset_accumulated_host_memory_stats": lambda: None,
        "reset_max_memory_allocated": memory.reset_peak_memory_stats,
        "reset_peak_host_memory_stats": lambda: None,
        "set_sync_debug_mode": _set_sync_debug_mode,
    }


def _properties(device: DeviceLike = None) -> DeviceProperties:
    index = state.index_of(device)
    name, total_memory = device_module.get_device_properties(index)
    return DeviceProperties(name, total_memory, uuid=str(uuid.UUID(int=index)), pci_bus_id=index)


@contextlib.contextmanager
def _without_cache() -> Iterator[None]:
    """The device keeps no freed memory in any case."""
    yield


def _set_sync_debug_mode(debug_mode: int | str) -> None:
    if debug_mode not in (0, "default"):
        raise NotImplementedError(state.unsupported(f"torch.cuda.set_sync_debug_mode({debug_mode!r})"))


def legacy_tensor_types() -> dict[str, type]:
    """`torch.cuda.FloatTensor` and its like, which a build without CUDA has but cannot call."""
    names = [name for name in torch.cuda.__all__ if name.endswith("Tensor")]
    # `Tensor.type` goes by the name of the class.
    return {
        name: _LegacyTensorType(f"torch.cuda.{name}", (), {"stock": getattr(torch.cuda, name)})
        for name in names
    }


class _LegacyTensorType(type):
    stock: Any

    def __call__(cls, *arguments: Any, device: DeviceLike = None) -> torch.Tensor:
        place = torch.device("cuda", state.index_of(device))
        made: torch.Tensor = torch.empty(0, dtype=cls.stock.dtype, device=place).new(*arguments)
        return made

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.stock)

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.stock, name)
