"""The two operators. Each has a kernel for the host, which the device borrows, and one for shapes alone."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._higher_order_ops.flex_attention import _permute_strides

from rankwise._torch.compiler.flex.functions import over_tiles
from rankwise._torch.compiler.flex.tiles import Attention, Blocks

_INDICES = 4
_CALL = (
    "Tensor query, Tensor key, Tensor value, float scale, str score_mod, str mask_mod, "
    "Tensor?[] block_lists, SymInt[] block_sizes, Tensor?[] tensors, SymInt[] numbers, int for_scores, "
    "bool in_base_two"
)


class Call(NamedTuple):
    """The first arguments of both operators."""

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    score_mod: str
    mask_mod: str
    block_lists: list[Tensor | None]
    """Empty if the mask's function alone decides."""
    block_sizes: list[int]
    tensors: list[Tensor | None]
    """What the functions capture. Where one is None, it is the number at the same place."""
    numbers: list[int]
    for_scores: int
    """How many of those are `score_mod`'s. The rest are `mask_mod`'s."""
    in_base_two: bool
    """Whether the rows' statistics are logarithms to base two."""

    @property
    def captured(self) -> list[Any]:
        pairs = zip(self.tensors, self.numbers, strict=True)
        return [number if tensor is None else tensor for tensor, number in pairs]

    @property
    def unit(self) -> float:
        return math.log(2) if self.in_base_two else 1.0

    def attention(self) -> Attention:
        modify = over_tiles(self.score_mod, self.captured[: self.for_scores], takes=1)
        is_visible = over_tiles(self.mask_mod, self.captured[self.for_scores :], takes=0)
        blocks = (
            Blocks.read(self.block_lists, self.block_sizes, self.key.size(2)) if self.block_lists else None
        )
        return Attention(self.query, self.key, self.value, self.scale, modify, is_visible, blocks)


def _empty_like(model: Tensor, shape: Sequence[int]) -> Tensor:
    return _permute_strides(model.new_empty(shape), model.stride())


def _empty_results(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    query, rows = call.query, call.query.shape[:3]
    dtype = torch.float64 if query.dtype == torch.float64 else torch.float32
    output = _empty_like(query, (*rows, call.value.size(3)))
    return output, query.new_empty(rows, dtype=dtype), query.new_empty(rows, dtype=dtype)


def _forward(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    output, log_sums, maxima = _empty_results(call)
    call.attention().forward(output, log_sums, maxima)
    return output, log_sums.div_(call.unit), maxima.div_(call.unit)


def _empty_gradients(call: Call, wanted: list[bool], *unused: object) -> list[Tensor]:
    """For the query, the key, the value, and each captured tensor whose gradient is wanted."""
    gradients = [_empty_like(tensor, tensor.shape) for tensor in (call.query, call.key, call.value)]
    for tensor, is_wanted in zip(call.captured, wanted, strict=False):
        if is_wanted:
            gradients.append(tensor.new_empty(tensor.shape))
    return gradients


def _backward(
    call: Call,
    wanted: list[bool],
    joint: str,
    output: Tensor,
    log_sums: Tensor,
    for_output: Tensor | None,
    for_log_sums: Tensor | None,
) -> list[Tensor]:
    attention, captured = call.attention(), call.captured[: call.for_scores]
    differentiate = over_tiles(joint, captured, takes=2, gives=[0, *[None] * (_INDICES + len(captured))])
    for_output = torch.zeros_like(output) if for_output is None else for_output
    for_log_sums = torch.zeros_like(log_sums) if for_log_sums is None else for_log_sums / call.unit
    for_captured = [
        torch.zeros_like(tensor, dtype=attention.dtype) if is_wanted else None
        for tensor, is_wanted in zip(captured, wanted, strict=True)
    ]
    results = output, log_sums * call.unit
    sums = attention.backward(results, (for_output, for_log_sums), differentiate, for_captured)
    sums += [total for total in for_captured if total is not None]
    return [empty.copy_(total) for empty, total in zip(_empty_gradients(call, wanted), sums, strict=True)]


_library = torch.library.Library("rankwise_virtual", "FRAGMENT")


def _define(name: str, rest: str, on_host: Callable[..., Any], on_shapes: Callable[..., Any]) -> Any:
    def taking_call(kernel: Callable[..., Any]) -> Callable[..., Any]:
        count = len(Call._fields)
        return lambda *arguments: kernel(Call(*arguments[:count]), *arguments[count:])

    _library.define(f"{name}({_CALL}{rest}", tags=torch.Tag.flexible_layout)
    _library.impl(name, taking_call(on_host), "CPU")
    torch.library.register_fake(f"{_library.ns}::{name}", taking_call(on_shapes), lib=_library)
    return getattr(torch.ops.rankwise_virtual, name).default


forward = _define("flex_attention", ") -> (Tensor, Tensor, Tensor)", _forward, _empty_results)
backward = _define(
    "flex_attention_backward",
    ", bool[] wanted, str joint, Tensor output, Tensor log_sums, Tensor? for_output, Tensor? for_log_sums"
    ") -> Tensor[]",
    _backward,
    _empty_gradients,
)
