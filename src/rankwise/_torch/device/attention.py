"""The CPU's fused attention under cuDNN's name. DTensor can shard that operator, and not the CPU's own."""

import torch
from torch import Tensor

aten = torch.ops.aten


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    compute_log_sumexp: bool,
    dropout: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[object, ...]:
    output, log_sum_exp = aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, dropout, is_causal, attn_mask=mask, scale=scale
    )
    seed, offset = (query.new_zeros((), dtype=torch.int64) for _ in range(2))
    log_sum_exp = log_sum_exp.contiguous().unsqueeze(-1)
    return (
        _laid_out_like(query, output),
        log_sum_exp,
        None,
        None,
        query.size(2),
        key.size(2),
        seed,
        offset,
        None,
    )


def _backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    log_sum_exp: Tensor,
    seed: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    query_offsets: Tensor | None,
    key_offsets: Tensor | None,
    query_length: int,
    key_length: int,
    dropout: float,
    is_causal: bool,
    *,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    inputs = query, key, value
    log_sum_exp = log_sum_exp.reshape(query.shape[:3])
    gradients = aten._scaled_dot_product_flash_attention_for_cpu_backward(
        gradient, *inputs, output, log_sum_exp, dropout, is_causal, attn_mask=mask, scale=scale
    )
    return tuple(map(_laid_out_like, inputs, gradients))


def _laid_out_like(model: Tensor, result: Tensor) -> Tensor:
    """DTensor and compiled graphs count on the strides that cuDNN gives."""
    return result if result.stride() == model.stride() else torch.empty_like(model).copy_(result)


KERNELS = {
    "_scaled_dot_product_cudnn_attention": _forward,
    "_scaled_dot_product_cudnn_attention_backward": _backward,
}
