"""DeepSpeed compiles its optimizers with nvcc, even the one that a plain configuration selects."""

from collections.abc import Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from rankwise.support.importing import when_imported
from rankwise.virtual import state


def serve_extensions() -> None:
    when_imported("deepspeed.ops.op_builder.builder", _replace_builds)


def _replace_builds(builders: ModuleType) -> None:
    build = builders.CUDAOpBuilder.jit_load

    def jit_load(builder: Any, *arguments: Any, **options: Any) -> Any:
        if builder.name == "fused_adam":
            return SimpleNamespace(multi_tensor_adam=_adam_step)
        if isinstance(builder, builders.TorchCPUOpBuilder):
            return build(builder, *arguments, **options)
        raise NotImplementedError(state.unsupported(f"DeepSpeed's CUDA extension {builder.name}"))

    builders.CUDAOpBuilder.jit_load = jit_load
    # The optimizers for offloading are C++ alone, and link to CUDA only because they see a GPU.
    builders.TorchCPUOpBuilder.build_for_cpu = property(lambda builder: True, lambda builder, value: None)


@torch.no_grad()
def _adam_step(
    chunk_size: int,
    overflowed: Tensor,
    tensors: Sequence[Sequence[Tensor]],
    rate: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    step: int,
    decouples_decay: int,
    corrects_bias: int,
    decay: float,
) -> None:
    mean_correction = 1 - beta1**step if corrects_bias else 1
    square_correction = 1 - beta2**step if corrects_bias else 1
    for gradient, parameter, mean, square in zip(*tensors, strict=True):
        if decouples_decay:
            parameter.mul_(1 - rate * decay)
        elif decay:
            gradient = gradient.add(parameter, alpha=decay)
        mean.lerp_(gradient, 1 - beta1)
        square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        spread = square.float().div(square_correction).sqrt_().add_(epsilon)
        parameter.addcdiv_(mean, spread, value=-rate / mean_correction)
