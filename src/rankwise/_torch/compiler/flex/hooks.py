"""Sends torch's two higher-order operators for flex attention to ours, in eager code and in Inductor."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from rankwise._torch.patching import patch_on_import, replace, required


def introduce(kind: str, dispatch_key: str) -> None:
    patch_on_import("torch.nn.attention.flex_attention", lambda flex: _accept(flex, kind, dispatch_key))
    patch_on_import("torch._inductor.lowering", lambda lowering: _add_lowerings(lowering, kind))


def _accept(flex: ModuleType, kind: str, dispatch_key: str) -> None:
    # This defines the operators, which code from the compiler's cache calls with no lowering before it.
    from rankwise._torch.compiler.flex import routes

    def accepting(validate: Callable[..., None]) -> Callable[..., None]:
        def validate_others(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
            if query.device.type != kind:
                validate(query, key, value)

        return validate_others

    replace(flex, "_validate_device", accepting)
    key = getattr(torch._C.DispatchKey, dispatch_key)
    torch.ops.higher_order.flex_attention.py_impl(key)(routes.EAGER.forward)
    torch.ops.higher_order.flex_attention_backward.py_impl(key)(routes.EAGER.backward)
    if dispatch_key == "PrivateUse1":
        _autocast_as_on_cuda(kind)


def _autocast_as_on_cuda(kind: str) -> None:
    attend, key = torch.ops.higher_order.flex_attention, required(torch._C.DispatchKey, "AutocastPrivateUse1")

    def cast_and_attend(*arguments: Any) -> Any:
        tensors = torch.amp.autocast_mode._cast(arguments[:3], kind, torch.get_autocast_dtype(kind))
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key)):
            return attend(*tensors, *arguments[3:])

    attend.py_impl(key)(cast_and_attend)


def _add_lowerings(lowering: ModuleType, kind: str) -> None:
    """Inductor's own are templates for Triton."""
    from rankwise._torch.compiler.flex import routes

    route = routes.for_inductor(
        functools.partial(required(lowering, "fallback_handler"), add_to_fallback_set=False)
    )
    table = required(lowering, "lowerings")

    def by_device(ours: Callable[..., Any], stock: Callable[..., Any]) -> Callable[..., Any]:
        return lambda query, *rest: (ours if query.get_device().type == kind else stock)(query, *rest)

    for name, lower in (("flex_attention", route.forward), ("flex_attention_backward", route.backward)):
        operator = required(torch.ops.higher_order, name)
        table[operator] = by_device(lower, table[operator])
