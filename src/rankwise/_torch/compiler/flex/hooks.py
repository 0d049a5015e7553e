"""Sends torch's two higher-order operators for flex attention to ours, in eager code and in Inductor."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch

from rankwise._torch.patching import patch_on_import, replace, required

_SCORE_AND_INDICES = 5


def introduce(kind: str, dispatch_key: str) -> None:
    patch_on_import("torch.nn.attention.flex_attention", lambda flex: _accept(flex, kind, dispatch_key))
    patch_on_import("torch._inductor.lowering", lambda lowering: _add_lowerings(lowering, kind))


def _accept(flex: ModuleType, kind: str, dispatch_key: str) -> None:
    def accepting(validate: Callable[..., None]) -> Callable[..., None]:
        def validate_others(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
            if query.device.type != kind:
                validate(query, key, value)

        return validate_others

    replace(flex, "_validate_device", accepting)
    eager = _Route(lambda operator: operator, _lend, lambda graph: graph, is_compiled=False)
    key = getattr(torch._C.DispatchKey, dispatch_key)
    torch.ops.higher_order.flex_attention.py_impl(key)(eager.forward)
    torch.ops.higher_order.flex_attention_backward.py_impl(key)(eager.backward)
    if dispatch_key == "PrivateUse1":
        _autocast_as_on_cuda(kind)


def _autocast_as_on_cuda(kind: str) -> None:
    attend, key = torch.ops.higher_order.flex_attention, required(torch._C.DispatchKey, "AutocastPrivateUse1")

    def cast_and_attend(*arguments: Any) -> Any:
        tensors = torch.amp.autocast_mode._cast(arguments[:3], kind, torch.get_autocast_dtype(kind))
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key)):
            return attend(*tensors, *arguments[3:])

    attend.py_impl(key)(cast_and_attend)
    torch.ops.higher_order.flex_attention_backward.fallthrough(key)


def _add_lowerings(lowering: ModuleType, kind: str) -> None:
    """Inductor's own are templates for Triton."""
    as_call = functools.partial(required(lowering, "fallback_handler"), add_to_fallback_set=False)
    route = _Route(as_call, _write_out, lambda subgraph: subgraph.graph_module, is_compiled=True)
    table = required(lowering, "lowerings")

    def by_device(ours: Callable[..., Any], stock: Callable[..., Any]) -> Callable[..., Any]:
        return lambda query, *rest: (ours if query.get_device().type == kind else stock)(query, *rest)

    for name, lower in (("flex_attention", route.forward), ("flex_attention_backward", route.backward)):
        operator = required(torch.ops.higher_order, name)
        table[operator] = by_device(lower, table[operator])


def _lend(*functions: Any) -> contextlib.AbstractContextManager[list[str]]:
    from rankwise._torch.compiler.flex.functions import lend

    return lend(*functions)


@contextlib.contextmanager
def _write_out(*graphs: Any) -> Iterator[list[str]]:
    from rankwise._torch.compiler.flex.functions import source_of

    yield [source_of(graph) for graph in graphs]


@dataclass
class _Route:
    """`forward` and `backward` take the arguments of torch's operators, as tensors or as Inductor's nodes."""

    caller_of: Callable[[Any], Callable[..., Any]]
    as_text: Callable[..., contextlib.AbstractContextManager[list[str]]]
    function_of: Callable[[Any], Any]
    is_compiled: bool

    def forward(self, query: Any, key: Any, value: Any, score_mod: Any, block_mask: Any, *rest: Any) -> Any:
        from rankwise._torch.compiler.flex import operators

        with self.as_text(*map(self.function_of, (score_mod, block_mask[-1]))) as texts:
            call = self._call((query, key, value), texts, block_mask, *rest)
            return self.caller_of(operators.forward)(*call)

    def backward(self, *arguments: Any) -> Any:
        from rankwise._torch.compiler.flex import operators

        inputs, results_and_gradients = arguments[:3], arguments[3:7]
        score_mod, joint, block_mask, *rest = arguments[7:]
        (returned,) = self.function_of(joint).graph.output_node().args
        wanted = [gradient is not None for gradient in returned[_SCORE_AND_INDICES:]]
        with self.as_text(*map(self.function_of, (score_mod, block_mask[-1], joint))) as texts:
            call = self._call(inputs, texts[:2], block_mask, *rest)
            gradients = self.caller_of(operators.backward)(*call, wanted, texts[2], *results_and_gradients)
        for_captured = iter(gradients[3:])
        return *gradients[:3], tuple(next(for_captured) if is_wanted else None for is_wanted in wanted)

    def _call(
        self,
        inputs: tuple[Any, ...],
        texts: list[str],
        block_mask: Any,
        scale: float,
        options: dict[str, Any],
        for_scores: tuple[Any, ...] = (),
        for_mask: tuple[Any, ...] = (),
    ) -> tuple[Any, ...]:
        """As `operators.Call`."""
        tensors, numbers = [], []
        for captured in (*for_scores, *for_mask):
            is_tensor = hasattr(captured, "dtype")
            tensors.append(captured if is_tensor else None)
            numbers.append(0 if is_tensor else captured)
        blocks = list(block_mask[2:6]) if self.is_compiled else [], list(block_mask[-3:-1])
        in_base_two = not self.is_compiled or options.get("BACKEND") != "FLASH"
        return *inputs, scale, *texts, *blocks, tensors, numbers, len(for_scores), in_base_two
