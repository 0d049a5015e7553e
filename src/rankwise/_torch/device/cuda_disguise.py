"""Makes a build of torch that has no CUDA send its CUDA and NCCL calls to another device."""

import functools
import sys
import zlib
from collections.abc import Callable
from datetime import timedelta
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from rankwise._torch.device.custom_device import MakeBackend, forget_accelerator

_NCCL_VERSION = (2, 27, 0)
_MEMORY_HISTORY = ("_record_memory_history", "_snapshot", "_dump_snapshot")


def built_for() -> str | None:
    """The accelerator whose own code is compiled into this torch, which a disguise cannot replace."""
    if torch.version.hip:
        return "ROCm"
    return "CUDA" if torch.version.cuda else "XPU" if getattr(torch.version, "xpu", None) else None


def replace_cuda_module(module: ModuleType, extras: dict[str, Any]) -> None:
    names = {name: getattr(module, name) for name in module.__all__ if name != "memory"} | extras
    names |= {name: getattr(module, name) for name in ("_lazy_init", "_is_in_bad_fork")}
    names |= {"_DeviceGuard": module.device, "_sleep": lambda cycles: None, "_lazy_call": _call_now}
    vars(torch.cuda).update(names)
    for part in (torch.cuda.memory, torch.cuda.random, torch.cuda.streams, torch.cuda.graphs):
        vars(part).update({name: value for name, value in names.items() if name in vars(part)})
    vars(torch.cuda.memory).update({name: getattr(module.memory, name) for name in _MEMORY_HISTORY})
    # What the replaced module would have held as variables is now asked of the other.
    for name in ("_initialized", "default_generators"):
        delattr(torch.cuda, name)
    vars(torch.cuda)["__getattr__"] = module.__getattr__
    private = {
        "_cuda_setDevice": module.set_device,
        "_cuda_getDevice": module.current_device,
        "_cuda_isHistoryEnabled": module.memory._is_history_enabled,
        "_cuda_attach_out_of_memory_observer": module.memory._attach_out_of_memory_observer,
    }
    # Dynamo refuses one function under two names for which it has different rules.
    vars(torch._C).update({name: functools.partial(function) for name, function in private.items()})
    _update_dynamo(names)
    forget_accelerator()


def _call_now(function: Callable[[], object], **options: object) -> None:
    function()


def _update_dynamo(names: dict[str, Any]) -> None:
    """It copies torch.cuda's functions when it is imported."""
    if interfaces := sys.modules.get("torch._dynamo.device_interface"):
        for name in names.keys() & vars(interfaces.CudaInterface).keys():
            value = names[name]
            setattr(interfaces.CudaInterface, name, value if isinstance(value, type) else staticmethod(value))


def replace_cuda_storages(resize: Callable[[torch.UntypedStorage, int], None]) -> None:
    """Making and resizing a CUDA storage are compiled out."""
    storage_type: Any = torch.UntypedStorage
    stock_new, stock_resize = storage_type.__new__, storage_type.resize_

    def new(cls: type, *arguments: Any, **options: Any) -> Any:
        device = options.get("device")
        if device is None or torch.device(device).type != "cuda":
            return stock_new(cls, *arguments, **options)
        host = stock_new(cls, *arguments) if arguments and not isinstance(arguments[0], int) else None
        size = len(host) if host is not None else arguments[0] if arguments else 0
        storage = torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()
        return storage if host is None else storage.copy_(host)

    def resize_(storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
        (resize if storage.device.type == "cuda" else stock_resize)(storage, size)
        return storage

    storage_type.__new__, storage_type.resize_ = new, resize_


def replace_nccl(make: MakeBackend) -> None:
    class IsNccl(type):
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, torch._C._distributed_c10d.Backend) and instance.name() == "nccl"

    class ProcessGroupNCCL(metaclass=IsNccl):
        class Options:
            def __init__(self, is_high_priority_stream: bool = False) -> None:
                self.is_high_priority_stream = is_high_priority_stream
                self.config = SimpleNamespace()
                self._timeout = timedelta(minutes=10)

        def __new__(cls, store: dist.Store, rank: int, size: int, options: Any = None) -> Any:
            return make(store, rank, size, (options or cls.Options())._timeout)

    c10d = vars(dist.distributed_c10d)
    c10d.update(
        ProcessGroupNCCL=ProcessGroupNCCL, _NCCL_AVAILABLE=True, default_pg_nccl_timeout=timedelta(minutes=10)
    )
    vars(dist)["ProcessGroupNCCL"] = ProcessGroupNCCL
    major, minor, patch = _NCCL_VERSION
    vars(torch._C).update(_nccl_version=lambda: major << 32 | minor << 16 | patch, _nccl_version_suffix=bytes)
    vars(torch._C._distributed_c10d).setdefault("_hash_tensors", _hash_tensors)
    # DDP's logger insists on a CUDA timer, which is compiled out.
    logger: Any = dist.Logger
    logger.set_runtime_stats_and_log = lambda self: None


def _hash_tensors(tensors: list[torch.Tensor]) -> int:
    """Object collectives log this in debug mode, wherever there is NCCL."""
    return zlib.crc32(b"".join(tensor.cpu().numpy().tobytes() for tensor in tensors))
