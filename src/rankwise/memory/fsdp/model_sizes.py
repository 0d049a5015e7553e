"""Counts a model's parameters as FSDP2 groups them. Only shapes are read, so a meta model will do."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import nn

from rankwise.support.errors import UsageError

Blocks = type[nn.Module] | nn.Module | Iterable[type[nn.Module] | nn.Module] | None


class Size(NamedTuple):
    """Of a set of parameters, in bytes."""

    stored: int
    shard: int
    trained_shard: int
    """A rank's share of those that need a gradient."""
    gathered: int
    """All of them, in the dtype of computation."""
    gradients: int
    reduced: int
    """The gradients, in the dtype of reduction."""


class ModelSizes(NamedTuple):
    whole: Size
    block: Size
    """The largest of any block, figure by figure."""
    rest: Size
    tied: Size
    largest_trained_shard: int
    buffers: int


class Precision(NamedTuple):
    compute: torch.dtype | None = None
    reduce: torch.dtype | None = None


def size_model(model: nn.Module, blocks: Blocks, world_size: int, precision: Precision) -> ModelSizes:
    parameters = list(model.parameters())
    if not parameters:
        raise UsageError(f"the {type(model).__name__} has no parameters to shard")
    if any(nn.parameter.is_lazy(parameter) for parameter in parameters):
        raise UsageError("the model has lazy parameters, which have no size yet; run it once first")

    def size(group: Iterable[nn.Parameter]) -> Size:
        return Size(
            *map(sum, zip([0] * 6, *(_size(one, world_size, precision) for one in group), strict=True))
        )

    groups = [list(block.parameters()) for block in _find_blocks(model, blocks)]
    in_blocks = {parameter for group in groups for parameter in group}
    rest = [parameter for parameter in parameters if parameter not in in_blocks]
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    return ModelSizes(
        whole=size(parameters),
        block=Size(*map(max, zip(size([]), *map(size, groups), strict=True))),
        rest=size(rest),
        tied=size(parameter for parameter in rest if uses[parameter] > 1),
        largest_trained_shard=max(size([parameter]).trained_shard for parameter in parameters),
        buffers=sum(buffer.numel() * buffer.element_size() for buffer in model.buffers()),
    )


def _size(parameter: nn.Parameter, world_size: int, precision: Precision) -> Size:
    # FSDP pads the first dimension to a multiple of the world size.
    rows, *others = parameter.shape or (1,)
    shard = -(-rows // world_size) * math.prod(others)
    compute = precision.compute if precision.compute and parameter.is_floating_point() else parameter.dtype
    trained = shard if parameter.requires_grad else 0
    return Size(
        stored=shard * world_size * parameter.dtype.itemsize,
        shard=shard * parameter.dtype.itemsize,
        trained_shard=trained * parameter.dtype.itemsize,
        gathered=shard * world_size * compute.itemsize,
        gradients=trained * world_size * compute.itemsize,
        reduced=trained * world_size * (precision.reduce or compute).itemsize,
    )


def _find_blocks(model: nn.Module, blocks: Blocks) -> list[nn.Module]:
    inner = list(model.modules())[1:]
    if blocks is None:
        if any(_is_sharded(module) for module in model.modules()):
            return [module for module in inner if _is_sharded(module)]
        return list(_listed_modules(model))
    if isinstance(blocks, nn.ModuleDict):
        blocks = blocks.values()
    named = list(blocks) if isinstance(blocks, Iterable) else [blocks]
    classes = tuple(block for block in named if isinstance(block, type))
    chosen = {id(block) for block in named}
    found = [module for module in inner if isinstance(module, classes) or id(module) in chosen]
    if named and not found:
        raise UsageError("blocks= matches no module of the model; give the blocks or their class")
    return found


def _is_sharded(module: nn.Module) -> bool:
    return any(base.__name__ == "FSDPModule" for base in type(module).__mro__)


def _listed_modules(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists, which is where models keep their repeated layers."""
    is_list = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
    for child in module.children():
        if is_list and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield child
        else:
            yield from _listed_modules(child)
