"""Operators that torch expects of an accelerator and that have no CPU kernel to borrow."""

from collections.abc import Callable

import torch
from torch import Tensor

from rankwise._torch.custom_device import can_swap_data
from rankwise.virtual import batch_norm, state

_libraries: list[torch.library.Library] = []


def register(key: str) -> None:
    aten = torch.library.Library("aten", "IMPL")
    _libraries.append(aten)
    kernels: dict[str, Callable[..., object]] = {"set_": _set_empty, "native_dropout": _dropout}
    for name, kernel in (kernels | batch_norm.KERNELS).items():
        aten.impl(name, kernel, key)
    # Above autograd too, which then differentiates their parts.
    for level in (key, f"Autograd{key}"):
        aten.impl("_thnn_fused_lstm_cell", _lstm_cell, level)
        aten.impl("_thnn_fused_gru_cell", _gru_cell, level)
        if state.kind == "virtual":
            aten.impl("_has_compatible_shallow_copy_type", _has_compatible_type, level)


def _set_empty(tensor: Tensor) -> Tensor:
    return tensor.set_(tensor.new_empty(0))  # type: ignore[call-overload,no-any-return]


def _dropout(input: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """The CPU kernel takes no generator, so it would draw from the CPU's."""
    mask = torch.empty_like(input, dtype=torch.bool)
    if train is False:
        return input.clone(), mask.fill_(True)
    mask.bernoulli_(1 - p)
    return input.mul(mask).mul_(1 / (1 - p) if p < 1 else 0), mask


def _with_bias(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _with_bias(from_input, input_bias) + _with_bias(from_hidden, hidden_bias)
    admit, keep, candidate, emit = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates.new_empty(0)


def _gru_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    input_reset, input_update, input_new = _with_bias(from_input, input_bias).chunk(3, 1)
    hidden_reset, hidden_update, hidden_new = _with_bias(from_hidden, hidden_bias).chunk(3, 1)
    new = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return (hidden - new) * (input_update + hidden_update).sigmoid() + new, hidden.new_empty(0)


def _has_compatible_type(first: Tensor, second: Tensor) -> bool:
    """Lets `parameter.data = ...` cross between host and device, as `Module.to` and FSDP need."""
    are_plain = all(
        tensor.layout == torch.strided and tensor.device.type in ("cpu", state.kind)
        for tensor in (first, second)
    )
    return are_plain and can_swap_data(first, second)
