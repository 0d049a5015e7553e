"""Turns a call of torch's higher-order operators into one of ours."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rankwise._torch.compiler.flex import functions, operators

_SCORE_AND_INDICES = 5


@dataclass
class Route:
    """`forward` and `backward` take the arguments of torch's operators, as tensors or as Inductor's nodes."""

    caller_of: Callable[[Any], Callable[..., Any]]
    as_text: Callable[..., contextlib.AbstractContextManager[list[str]]]
    function_of: Callable[[Any], Any]
    is_compiled: bool

    def forward(self, query: Any, key: Any, value: Any, score_mod: Any, block_mask: Any, *rest: Any) -> Any:
        with self.as_text(*map(self.function_of, (score_mod, block_mask[-1]))) as texts:
            call = self._call((query, key, value), texts, block_mask, *rest)
            return self.caller_of(operators.forward)(*call)

    def backward(self, *arguments: Any) -> Any:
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


EAGER = Route(lambda operator: operator, functions.lend, lambda function: function, is_compiled=False)


def for_inductor(caller_of: Callable[[Any], Callable[..., Any]]) -> Route:
    def write_out(*graphs: Any) -> contextlib.AbstractContextManager[list[str]]:
        return contextlib.nullcontext([functions.source_of(graph) for graph in graphs])

    return Route(caller_of, write_out, lambda subgraph: subgraph.graph_module, is_compiled=True)
