"""The `c10d::*` operators through which every process group communicates, and what their arguments mean."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from rankwise._torch.patching import TorchChangedError, required

_NAMES = {
    "_allgather_base_": "all_gather_into_tensor",
    "_reduce_scatter_base_": "reduce_scatter_tensor",
    "allgather_": "all_gather",
    "allgather_coalesced_": "all_gather_coalesced",
    "allgather_into_tensor_coalesced_": "all_gather_into_tensor",
    "allreduce_": "all_reduce",
    "allreduce_coalesced_": "all_reduce",
    "alltoall_": "all_to_all",
    "alltoall_base_": "all_to_all_single",
    "recv_any_source_": "recv",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter_tensor",
}
_REDUCTION_KINDS = dist.ReduceOp.RedOpType.__members__
_REDUCTIONS = {kind.value: name for name, kind in _REDUCTION_KINDS.items()}
_ARGUMENTS_RELIED_ON = {
    "_allgather_base_": ("async_op",),
    "_reduce_scatter_base_": ("reduce_op",),
    "allgather_": (),
    "allreduce_": ("reduce_op", "async_op", "timeout"),
    "alltoall_": (),
    "alltoall_base_": ("output_split_sizes",),
    "barrier": ("async_op",),
    "broadcast_": ("root_rank",),
    "gather_": ("root_rank",),
    "recv_": ("src", "tag"),
    "reduce_": ("reduce_op", "root_rank"),
    "reduce_scatter_": ("reduce_op",),
    "scatter_": ("root_rank",),
    "send": ("dst", "tag"),
}
"""Operators and arguments are found by name, so one that torch renamed would go unchecked without a word."""
_OPTIONS_THAT_REDUCE = frozenset(
    required(torch._C._distributed_c10d, f"{call}Options")
    for call in ("Allreduce", "AllreduceCoalesced", "Reduce", "ReduceScatter")
)
_NUMBERS = ("int", "bool")
_unbox_group: Callable[[Any], dist.ProcessGroup] = required(dist.ProcessGroup, "unbox")


@dataclass(frozen=True, slots=True, eq=False)
class Operator:
    """Positions are None where the operator has no such argument."""

    overload: Any
    name: str
    """As in torch.distributed. A coalesced call has the name of the plain one, which it may meet."""
    group_at: int
    reduction_at: int | None
    peer_at: int | None
    tag_at: int | None
    splits_at: int | None
    async_at: int | None
    timeout_at: int | None
    numbers_from: int
    """All the arguments from here on are numbers."""
    others_at: tuple[int, ...]
    """The lists and numbers between those and the group."""

    def options(self, args: tuple[Any, ...], given: Any) -> tuple[object, ...]:
        """All arguments but the tensors and the group, in a form that can be a key.

        `given` is the last argument of the group's method that made them, if one did.
        """
        options = args[self.numbers_from :]
        for at in self.others_at:
            value = args[at] if at < len(args) else None
            options += (tuple(value) if type(value) is list else value,)
        if self.reduction_at is None:
            return options
        # The operator's copy can be read only through TorchScript, which takes several times as long.
        if type(given) in _OPTIONS_THAT_REDUCE:
            return (*options, hash(given.reduceOp))
        # `.op()` would first raise and catch an AttributeError.
        return (*options, args[self.reduction_at]._get_method("op")())

    def group(self, args: Sequence[Any]) -> dist.ProcessGroup:
        return _unbox_group(args[self.group_at])

    def tensors(self, args: Sequence[Any]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Inputs and outputs. They are the same list for a call that has one argument for both."""
        outputs = _flatten(args[0])
        return (outputs if self.group_at == 1 else _flatten(args[1])), outputs

    def reduction(self, args: Sequence[Any]) -> str:
        return "" if self.reduction_at is None else _REDUCTIONS.get(args[self.reduction_at].op(), "unknown")

    def is_blocking(self, args: Sequence[Any]) -> bool:
        # Trailing arguments that have their default value are left out.
        return self.async_at is not None and self.async_at < len(args) and not args[self.async_at]

    def timeout_seconds(self, args: Sequence[Any]) -> float:
        if self.timeout_at is None or self.timeout_at >= len(args) or args[self.timeout_at] <= 0:
            return float("inf")
        return float(args[self.timeout_at] / 1000)


def operators() -> list[Operator]:
    """Listed at run time, since each version of torch has a few more."""
    found = {}
    for qualified_name in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified_name.partition("::")
        if namespace == "c10d" and "." not in name and (operator := _describe(name)):
            found[name] = operator
    for name, arguments in _ARGUMENTS_RELIED_ON.items():
        if name not in found:
            raise TorchChangedError(f"operator c10d::{name} that takes a process group")
        for argument in arguments:
            if argument not in _positions(found[name].overload):
                raise TorchChangedError(f"argument {argument} in the operator c10d::{name}")
    # A hash that two reductions shared would let one pass for the other in `options`.
    for name, kind in _REDUCTION_KINDS.items():
        if name != "PREMUL_SUM" and hash(dist.ReduceOp(kind)) != kind.value:
            raise TorchChangedError(f"hash of ReduceOp.{name} that is its number")
    return list(found.values())


def _positions(overload: Any) -> dict[str, int]:
    return {argument.name: index for index, argument in enumerate(overload._schema.arguments)}


def _describe(name: str) -> Operator | None:
    overload = getattr(torch.ops.c10d, name).default
    at = _positions(overload)
    if at.get("process_group") not in (1, 2):
        return None
    types = [str(argument.type) for argument in overload._schema.arguments]
    numbers_from = max(index for index, kind in enumerate(types) if kind not in _NUMBERS) + 1
    between = range(at["process_group"] + 1, numbers_from)
    return Operator(
        overload,
        _NAMES.get(name, name.strip("_")),
        group_at=at["process_group"],
        reduction_at=at.get("reduce_op"),
        peer_at=at.get("root_rank") or at.get("dst") or at.get("src"),
        tag_at=at.get("tag"),
        splits_at=at.get("output_split_sizes"),
        async_at=at.get("async_op"),
        timeout_at=at.get("timeout"),
        numbers_from=numbers_from,
        others_at=tuple(index for index in between if any(number in types[index] for number in _NUMBERS)),
    )


def _flatten(value: Any) -> list[torch.Tensor]:
    if type(value) is not list:
        return [value]
    if value and type(value[0]) is list:
        return [tensor for inner in value for tensor in inner]
    return value
