"""Makes torch send the calls for one of its own vendors, `"cuda"` or `"xpu"`, to another device."""

import functools
import importlib
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import torch

from rankwise._torch.device.custom_device import forget_accelerator

_MEMORY_HISTORY = ("_record_memory_history", "_snapshot", "_dump_snapshot")
_SUBMODULES = ("memory", "random", "streams", "graphs")
_VARIABLES = ("_initialized", "default_generators")


def built_for() -> str | None:
    """The accelerator whose own code is compiled into this torch."""
    if torch.version.hip:
        return "ROCm"
    return "CUDA" if torch.version.cuda else "XPU" if getattr(torch.version, "xpu", None) else None


def replace_module(kind: str, module: ModuleType, extras: dict[str, Any]) -> None:
    """Only names that the vendor's module has, so that code which needs another vendor's fails here too."""
    names = {name: getattr(module, name) for name in module.__all__ if name != "memory"} | extras
    names |= {name: getattr(module, name) for name in ("_lazy_init", "_is_in_bad_fork", "_sleep")}
    names |= {name: getattr(module.memory, name) for name in _MEMORY_HISTORY}
    names |= {"_DeviceGuard": module.device, "_lazy_call": _call_now}
    # Otherwise extensions would be built with the vendor's compiler.
    names["_is_compiled"] = lambda: False
    names |= {name: getattr(module, name) for name in ("_exchange_device", "_maybe_exchange_device")}
    vendor = getattr(torch, kind)
    for part in (vendor, *(getattr(vendor, name) for name in _SUBMODULES if hasattr(vendor, name))):
        vars(part).update({name: value for name, value in names.items() if name in vars(part)})
    _ask_for_variables(vendor, module)
    forget_accelerator()


def _ask_for_variables(vendor: ModuleType, module: ModuleType) -> None:
    """What the vendor's module would have held as variables is now asked of the other."""

    def look_up(name: str) -> Any:
        if name not in _VARIABLES:
            raise AttributeError(f"module {vendor.__name__!r} has no attribute {name!r}")
        return getattr(module, name)

    for name in _VARIABLES:
        delattr(vendor, name)
    vars(vendor)["__getattr__"] = look_up


def refuse(module_name: str, names: Iterable[str], unsupported: Callable[[str], str]) -> None:
    """Makes functions and classes of a vendor's module raise an error that names them."""
    module = importlib.import_module(module_name)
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


def refuse_missing_bindings(prefixes: tuple[str, ...], unsupported: Callable[[str], str]) -> None:
    """Whatever is left of the vendor's module ends in a function of torch._C that this build lacks."""

    def missing(name: str) -> None:
        if name.startswith(prefixes):
            raise AttributeError(unsupported(f"torch._C.{name}"))
        raise AttributeError(f"module 'torch._C' has no attribute {name!r}")

    vars(torch._C)["__getattr__"] = missing


def _call_now(function: Callable[[], object], **options: object) -> None:
    function()


def replace_storages(kind: str, resize: Callable[[torch.UntypedStorage, int], None]) -> None:
    """Making and resizing a storage on the vendor's device are compiled out."""
    storage_type: Any = torch.UntypedStorage
    stock_new, stock_resize = storage_type.__new__, storage_type.resize_

    def new(cls: type, *arguments: Any, **options: Any) -> Any:
        device = options.get("device")
        if device is None or torch.device(device).type != kind:
            return stock_new(cls, *arguments, **options)
        host = stock_new(cls, *arguments) if arguments and not isinstance(arguments[0], int) else None
        size = len(host) if host is not None else arguments[0] if arguments else 0
        storage = torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()
        return storage if host is None else storage.copy_(host)

    def resize_(storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
        (resize if storage.device.type == kind else stock_resize)(storage, size)
        return storage

    storage_type.__new__, storage_type.resize_ = new, resize_
