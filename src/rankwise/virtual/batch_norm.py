"""The steps of SyncBatchNorm, which torch has only for GPUs. As there, sums are at least float32."""

from collections.abc import Callable

import torch
from torch import Tensor


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _all_but_channels(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


def _by_channel(values: Tensor, input: Tensor) -> Tensor:
    return values.reshape(1, -1, *[1] * (input.dim() - 2))


def _stats(input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_widened(input), _all_but_channels(input), correction=0)
    return mean, (variance + eps).rsqrt()


def _gather_stats_with_counts(
    input: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    counts = counts.to(means.dtype).unsqueeze(1)
    total = counts.sum()
    mean = (means * counts).sum(0) / total
    squares = ((invstds.pow(-2) - eps + (means - mean).square()) * counts).sum(0)
    for running, latest in ((running_mean, mean), (running_var, squares / (total - 1))):
        if running is not None:
            # Through `data`, since these updates do not count as versions on a GPU.
            running.data.copy_((1 - momentum) * running + momentum * latest)
    return mean, (squares / total + eps).rsqrt()


def _gather_stats(
    input: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    count: int,
) -> tuple[Tensor, Tensor]:
    counts = means.new_full((len(means),), count)
    return _gather_stats_with_counts(input, means, invstds, running_mean, running_var, momentum, eps, counts)


def _normalize(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, eps: float
) -> Tensor:
    scale = invstd if weight is None else invstd * weight
    output = (input - _by_channel(mean, input)) * _by_channel(scale, input)
    return (output if bias is None else output + _by_channel(bias, input)).to(input.dtype)


def _backward_reduce(
    grad: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    for_input: bool,
    for_weight: bool,
    for_bias: bool,
) -> tuple[Tensor | None, ...]:
    dims, dtype = _all_but_channels(input), mean.dtype if weight is None else weight.dtype
    grad_sum = _widened(grad).sum(dims)
    centered_sum = (grad * (input - _by_channel(mean, input))).sum(dims)
    return (
        grad_sum if for_input else None,
        centered_sum if for_input else None,
        (centered_sum * invstd).to(dtype) if for_weight else None,
        grad_sum.to(dtype, copy=True) if for_bias else None,
    )


def _backward_input(
    grad: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    grad_sum: Tensor,
    centered_sum: Tensor,
    counts: Tensor,
) -> Tensor:
    total = counts.sum()
    along_input = (input - _by_channel(mean, input)) * _by_channel(
        invstd.square() * centered_sum / total, input
    )
    scale = _by_channel(invstd if weight is None else invstd * weight, input)
    return ((grad - _by_channel(grad_sum / total, input) - along_input) * scale).to(input.dtype)


KERNELS: dict[str, Callable[..., object]] = {
    "batch_norm_stats": _stats,
    "batch_norm_gather_stats": _gather_stats,
    "batch_norm_gather_stats_with_counts": _gather_stats_with_counts,
    "batch_norm_elemt": _normalize,
    "batch_norm_backward_reduce": _backward_reduce,
    "batch_norm_backward_elemt": _backward_input,
}
