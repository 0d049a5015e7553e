"""Collectives whose names are private or differ between versions."""

import torch
import torch.distributed as dist


def all_gather_single(output: torch.Tensor, tensor: torch.Tensor) -> None:
    getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(output, tensor)


def reduce_scatter_single(output: torch.Tensor, tensor: torch.Tensor) -> None:
    getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)(output, tensor)


def premul_sum(factor: float) -> dist.ReduceOp:
    operation: dist.ReduceOp = dist._make_nccl_premul_sum(factor)
    return operation


def functional_sum(tensor: torch.Tensor) -> torch.Tensor:
    """Through the operators that DTensor and `torch.compile` use."""
    operators = torch.ops._c10d_functional
    group = dist.group.WORLD
    assert group is not None
    total: torch.Tensor = operators.wait_tensor(operators.all_reduce(tensor, "sum", group.group_name))
    return total
