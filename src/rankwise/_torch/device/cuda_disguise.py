"""Makes torch send its CUDA calls to another device."""

import functools
import importlib
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import torch

from rankwise._torch.device.custom_device import forget_accelerator, refusing_generator
from rankwise._torch.patching import patch_on_import

_CUDA_VERSION = "12.8"
_BINDINGS = ("_cuda_", "_nccl_", "_cudnn_")
_MEMORY_HISTORY = ("_record_memory_history", "_snapshot", "_dump_snapshot")


def built_for() -> str | None:
    """The accelerator whose own code is compiled into this torch."""
    if torch.version.hip:
        return "ROCm"
    return "CUDA" if torch.version.cuda else "XPU" if getattr(torch.version, "xpu", None) else None


def remove_cuda_bindings() -> None:
    """Makes a build for CUDA look like one without, so that nothing asks for a driver."""
    stubbed_in_every_build = ("_cuda_CUDAAllocator", "_cuda_isCurrentStreamCapturing")
    for name in list(vars(torch._C)):
        if name.startswith(_BINDINGS) and name not in stubbed_in_every_build and not name.endswith("Pool"):
            delattr(torch._C, name)
    vars(torch._C).update(_has_cuda=False, _has_cudnn=False, _has_cusparselt=False)


def replace_cuda_module(module: ModuleType, extras: dict[str, Any]) -> None:
    names = {name: getattr(module, name) for name in module.__all__ if name != "memory"} | extras
    names |= {name: getattr(module, name) for name in ("_lazy_init", "_is_in_bad_fork")}
    names |= {"_DeviceGuard": module.device, "_sleep": lambda cycles: None, "_lazy_call": _call_now}
    # Otherwise extensions would be built with nvcc.
    names["_is_compiled"] = lambda: False
    for name in ("_exchange_device", "_maybe_exchange_device"):
        names[name] = functools.partial(_exchange_device, module)
    vars(torch.cuda).update(names)
    torch.version.cuda = torch.version.cuda or _CUDA_VERSION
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
        "_cuda_clearCublasWorkspaces": lambda: None,
        "_cuda_emptyCache": module.empty_cache,
        "_cuda_getDeviceCount": module.device_count,
        "_cuda_hasPrimaryContext": lambda index: module.is_initialized(),
        "_cuda_setStream": lambda **identity: module.set_stream(module.Stream(**identity)),
        "_cuda_sleep": lambda cycles: None,
        "_cuda_synchronize": module.synchronize,
        "_cuda_isHistoryEnabled": module.memory._is_history_enabled,
        "_cuda_attach_out_of_memory_observer": module.memory._attach_out_of_memory_observer,
    }
    # Dynamo refuses one function under two names for which it has different rules.
    vars(torch._C).update({name: functools.partial(function) for name, function in private.items()})
    _update_dynamo(names)
    forget_accelerator()


def replace_libraries(runtime: object, nvtx: object) -> None:
    vars(torch.cuda)["_cudart"] = runtime
    vars(torch.cuda.profiler)["cudart"] = torch.cuda.cudart
    vars(torch.cuda.nvtx)["_nvtx"] = nvtx


def refuse(submodule: str, names: Iterable[str], unsupported: Callable[[str], str]) -> None:
    """Makes functions and classes of torch.cuda, or of a submodule, raise an error that names them."""
    module = importlib.import_module(f"torch.cuda.{submodule}") if submodule else torch.cuda
    for name in vars(module).keys() & set(names):
        stock = vars(module)[name]
        refusal = _refusal(unsupported(f"{module.__name__}.{name}"))
        if isinstance(stock, type):
            # It stays a class, for annotations and subclasses.
            refusal = type(name, (), {"__new__": refusal, "__module__": stock.__module__})
        else:
            functools.update_wrapper(refusal, stock)
        vars(module)[name] = vars(sys.modules[stock.__module__])[name] = refusal


def _refusal(message: str) -> Callable[..., Any]:
    def refuse(*arguments: object, **options: object) -> None:
        raise NotImplementedError(message)

    return refuse


def refuse_missing_bindings(unsupported: Callable[[str], str]) -> None:
    """Whatever is left of torch.cuda ends in a function of torch._C that this build lacks."""

    def missing(name: str) -> None:
        if name.startswith(_BINDINGS):
            raise AttributeError(unsupported(f"torch._C.{name}"))
        raise AttributeError(f"module 'torch._C' has no attribute {name!r}")

    vars(torch._C)["__getattr__"] = missing


def refuse_code_generation(message: str) -> None:
    """Inductor would write Triton kernels for "cuda", and ask a driver to run them."""

    def register(backends: ModuleType) -> None:
        refusal = refusing_generator(message)
        backends.register_backend_for_device("cuda", refusal, refusal)

    patch_on_import("torch._inductor.codegen.common", register)
    # It would start a pool of processes for those kernels before it asks.
    patch_on_import("torch._inductor.config", lambda config: setattr(config, "compile_threads", 1))


def _exchange_device(module: ModuleType, index: int) -> int:
    previous: int = module.current_device() if index >= 0 else -1
    module.set_device(index)
    return previous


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
