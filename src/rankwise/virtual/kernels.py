"""Operators that torch expects of an accelerator and that have no CPU kernel to borrow."""

import functools
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from rankwise._torch.device import attention
from rankwise._torch.device.custom_device import can_swap_data
from rankwise.devices.profile import Profile
from rankwise.virtual import batch_norm, state, wide_kernels

_libraries: list[torch.library.Library] = []


def register(profile: Profile) -> None:
    key = profile.dispatch_key
    kernels: dict[str, Callable[..., object]] = {"native_dropout": _dropout, **batch_norm.KERNELS}
    if key == "CUDA":
        kernels |= _softmax_kernels()
        for library in ("cudnn", "miopen"):
            kernels[f"_use_{library}_ctc_loss"] = kernels[f"_use_{library}_ctc_loss.Tensor"] = _declines
    kernels["_lazy_clone"] = torch.clone  # Copy-on-write cannot share this allocator's blocks.
    aten = torch.library.Library("aten", "IMPL")
    _libraries.append(aten)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Some of these replace the native part's general kernel.
        for name, kernel in kernels.items():
            aten.impl(name, kernel, key, allow_override=True)
        wide_kernels.register(aten, key)
    attention.trim_sums_in_context_parallelism()
    aten.impl("_sparse_mm_reduce_impl", _refuse_sparse_reduction, f"SparseCsr{key}")
    # Above autograd too, which then differentiates their parts.
    for level in (key, f"Autograd{key}"):
        aten.impl("_thnn_fused_lstm_cell", _lstm_cell, level)
        aten.impl("_thnn_fused_gru_cell", _gru_cell, level)
        if profile.is_out_of_tree:
            aten.impl("_has_compatible_shallow_copy_type", _has_compatible_type, level)


def _declines(*arguments: object) -> bool:
    return False


def _refuse_sparse_reduction(*arguments: object) -> None:
    """Its CPU kernel saves what backward needs only if it sees requires_grad, which host aliases lack."""
    raise NotImplementedError(
        "torch.sparse.mm with a reduction, which CUDA lacks too, is not supported on the virtual device; "
        "run this with --device cpu"
    )


def _dropout(input: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """The CPU kernel takes no generator, so it would draw from the CPU's."""
    mask = torch.empty_like(input, dtype=torch.bool)
    if train is False:
        return input.clone(), mask.fill_(True)
    mask.bernoulli_(1 - p)
    return input.mul(mask).mul_(1 / (1 - p) if p < 1 else 0), mask


def _softmax_kernels() -> dict[str, Callable[..., object]]:
    """For "cuda" alone, torch leaves it to these kernels to go from half precision to float32 and back."""

    def forward(into: Callable[..., Tensor], input: Tensor, dim: int, half_to_float: bool) -> Tensor:
        input = input.float() if half_to_float else input
        return into(input, dim, False, out=input.new_empty(input.shape))

    def backward(
        into: Callable[..., Tensor], grad: Tensor, output: Tensor, dim: int, dtype: torch.dtype
    ) -> Tensor:
        target = {"out" if "log" in str(into) else "grad_input": grad.new_empty(grad.shape)}
        return into(grad, output, dim, grad.dtype, **target).to(dtype)

    return {
        name + suffix: functools.partial(kernel, getattr(torch.ops.aten, name + suffix).out)
        for name in ("_softmax", "_log_softmax")
        for suffix, kernel in (("", forward), ("_backward_data", backward))
    }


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
