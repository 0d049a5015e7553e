"""Keeps Dynamo out of Rankwise's code, and makes it treat a device module as it treats `torch.cuda`."""

import copy
import functools
import os
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch._prims_common import suggest_memory_format

from rankwise._torch.compiler import recomputation
from rankwise._torch.patching import patch_on_import, replace, required

_RANKWISE = os.path.join(os.path.dirname(os.path.dirname(os.path.dirname(__file__))), "")
_DEVICE = os.path.join(_RANKWISE, "virtual", "")
_PROCESSORS = 108  # Inductor warns of a device with few.
_INTERFACE = (
    *("device", "Event", "Stream", "current_device", "set_device", "device_count", "is_available"),
    *("stream", "current_stream", "set_stream", "synchronize", "memory_allocated", "is_bf16_supported"),
)


@functools.cache
def keep_out() -> None:
    patch_on_import("torch._dynamo.trace_rules", _skip_our_frames)


def _skip_our_frames(rules: ModuleType) -> None:
    """Our hooks may be inlined, where they see `is_compiling()` and do nothing. The device never is."""
    skip = required(rules, "SkipResult")(True, "it is a part of Rankwise")

    def skipping(check_file: Any) -> Any:
        def check(filename: str | None, is_inlined_call: bool = False) -> Any:
            if filename is not None and filename.startswith(_DEVICE if is_inlined_call else _RANKWISE):
                return skip
            return check_file(filename, is_inlined_call)

        return check

    replace(rules, "check_file", skipping)


def introduce(kind: str, index_of: Callable[[Any], int]) -> None:
    """Call it once `torch.<kind>` has its final functions. `index_of` reads a device argument of theirs."""
    keep_out()
    # `torch.get_device_module` is traced by looking this name up in torch.
    getattr(torch, kind).__name__ = f"torch.{kind}"
    patch_on_import("torch._dynamo", lambda dynamo: _introduce(dynamo, kind, index_of))
    _let_autocast_through()


def _let_autocast_through() -> None:
    """Higher-order operators, such as `torch.cond`, pass over autocast only on torch's own devices."""
    key = required(torch._C.DispatchKey, "AutocastPrivateUse1")
    required(torch._ops, "_HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS").append(key)
    for operator in required(torch._ops, "_higher_order_ops").values():
        operator.fallthrough(key)


def _introduce(dynamo: ModuleType, kind: str, index_of: Callable[[Any], int]) -> None:
    module = getattr(torch, kind)
    variables = required(dynamo, "variables")
    _register_interface(required(dynamo, "device_interface"), kind, module)
    _copy_rules(required(dynamo, "trace_rules"), kind, module)
    _copy_handlers(required(variables, "torch"), module)
    _add_classes(variables, module, index_of)
    _wait_before_freeing(dynamo, kind)
    replace(torch._C, "_conv_determine_backend_memory_format", functools.partial(_as_by_cudnn, kind))
    recomputation.allow_random_operators(kind)


def _register_interface(interfaces: ModuleType, kind: str, module: ModuleType) -> None:
    def set_stream_by_id(stream_id: int, device_index: int, device_type: int) -> None:
        stream = module.Stream(stream_id=stream_id, device_index=device_index, device_type=device_type)
        module.set_stream(stream)

    def properties(device: Any = None) -> Any:
        found = module.get_device_properties(device)
        return SimpleNamespace(**{"multi_processor_count": _PROCESSORS, **found._asdict()})

    worker: dict[str, Any] = {"get_device_properties": properties, "current_device": module.current_device}
    members = {name: getattr(module, name) for name in _INTERFACE} | {
        "exchange_device": module._exchange_device,
        "maybe_exchange_device": module._maybe_exchange_device,
        "_set_stream_by_id": set_stream_by_id,
        "get_raw_stream": lambda index: module.current_stream(index).stream_id,
        "get_device_properties": properties,
        "get_compute_capability": lambda device=None: 0,
        "Worker": type("Worker", (), {name: staticmethod(member) for name, member in worker.items()}),
    }
    members = {name: staticmethod(member) for name, member in members.items()}
    # This fills the table, which would otherwise be done later and over our entry.
    stock = dict(required(interfaces, "get_registered_device_interfaces")()).get(kind)
    if stock is None:
        interface = type("VirtualInterface", (required(interfaces, "DeviceInterface"),), members)
        for name in (kind, *(f"{kind}:{index}" for index in range(module.device_count()))):
            required(interfaces, "register_interface_for_device")(name, interface)
        return
    # Others hold the class of the device that we stand in for, which may have copied the real functions.
    for name in (*_INTERFACE, "exchange_device", "maybe_exchange_device", "get_raw_stream"):
        setattr(stock, name, members[name])
    stock.get_device_properties = staticmethod(module.get_device_properties)


def _copy_rules(rules: ModuleType, kind: str, module: ModuleType) -> None:
    """Which functions go into a graph, and which end it."""
    copied = {}
    for table in required(rules, "torch_name_rule_map"):
        for path, rule in table.items():
            name = path.rpartition(".")[2]
            if path.startswith("torch.cuda.") and not name.startswith("_") and name in vars(module):
                copied[f"torch.{kind}.{name}"] = rule
    if kind not in ("cuda", "xpu"):
        rules.torch_name_rule_map.append(copied)
    required(rules, "get_torch_obj_rule_map").cache_clear()


def _copy_handlers(functions: ModuleType, module: ModuleType) -> None:
    """How each of those is traced."""
    folded = required(functions, "constant_fold_functions")
    guarded = required(functions, "constant_fold_functions_need_guards")
    for function in (module.current_device, module.is_initialized):
        folded[function] = guarded[function] = None
    for function in (module.get_device_properties, module.is_available):
        folded[function] = None

    def with_ours(get_handlers: Any) -> Any:
        get_handlers.cache_clear()

        @functools.cache
        def handlers() -> Any:
            table = get_handlers()
            for name in ("current_stream", "synchronize"):
                if handler := table.get(getattr(torch.accelerator, name)):
                    table.setdefault(getattr(module, name), handler)
            return table

        return staticmethod(handlers)

    replace(required(functions, "TorchInGraphFunctionVariable"), "_get_handlers", with_ours)


def _add_classes(variables: ModuleType, module: ModuleType, index_of: Callable[[Any], int]) -> None:
    in_graph = required(required(variables, "UserDefinedClassVariable"), "_in_graph_classes")
    in_graph().update((module.Stream, module.Event))
    contexts = required(variables, "ctx_manager")
    if not hasattr(contexts, "GenericDeviceVariable"):
        return  # In an older torch, a block that selects a device ends the graph.

    def index(device: Any, optional: bool = True) -> int:
        return device if isinstance(device, int) else index_of(device)

    generic = required(contexts, "AcceleratorDeviceIndexVariable")
    variable = type("VirtualDeviceVariable", (generic,), {"_get_device_index_fn": staticmethod(index)})
    required(contexts, "_device_context_manager_map")[module.device] = variable


def _wait_before_freeing(dynamo: ModuleType, kind: str) -> None:
    """Only for torch's own GPUs does `del` wait for the other stream that last used the tensor."""

    def as_on_cuda(emit: Any) -> Any:
        streams = required(dynamo.variables, "streams")
        current_stream = required(streams, "get_current_stream")

        def method(self: Any, tensor: Any) -> None:
            if tensor.device is None or tensor.device.type != kind:
                return emit(self, tensor)  # type: ignore[no-any-return]
            disguised = copy.copy(tensor)
            disguised.device = torch.device("cuda")
            on_our_device = mock.Mock(side_effect=lambda _: current_stream(tensor.device))
            with mock.patch.object(streams, "get_current_stream", on_our_device):
                return emit(self, disguised)  # type: ignore[no-any-return]

        return method

    translator = required(required(dynamo, "symbolic_convert"), "InstructionTranslatorBase")
    replace(translator, "_maybe_emit_sync_dealloc", as_on_cuda, optional=True)


def _as_by_cudnn(kind: str, format_of_convolution: Any) -> Any:
    """Tracing would take every result for contiguous, although the device keeps channels last."""

    def function(given: torch.Tensor, weight: torch.Tensor, backend: Any) -> Any:
        if given.device.type != kind:
            return format_of_convolution(given, weight, backend)
        suggested = suggest_memory_format(given)
        return suggest_memory_format(weight) if suggested == torch.contiguous_format else suggested

    return function
