"""Reaches the part of a tensor that this rank holds, without any communication."""

import sys
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from rankwise._torch.patching import required


class LocalPart(NamedTuple):
    values: torch.Tensor
    """A plain tensor that shares the memory, and has no history."""
    partial_weight: float | None = None
    """For a term of a sum or mean over ranks, its factor."""


class FlatMember(NamedTuple):
    """A parameter that FSDP1 has flattened into another."""

    module: nn.Module
    attribute: str
    flat: nn.Parameter
    position: int

    @property
    def shape(self) -> torch.Size:
        shape: torch.Size = required(self.flat, "_shapes")[self.position]
        return shape

    @property
    def given_to_optimizer(self) -> torch.Tensor:
        originals = required(self.flat, "_params")
        tensor: torch.Tensor = self.flat if originals is None else originals[self.position]
        return tensor

    def values(self) -> torch.Tensor:
        """On the host, in the parameter's shape, with zeros where other ranks hold it."""
        return self._padded(self._cut(self._shard))

    def gradient(self) -> torch.Tensor | None:
        holder = self.given_to_optimizer
        if holder is self.flat:
            return None if holder.grad is None else self._padded(self._cut(holder.grad))
        if holder.grad is None:
            return None if self._place.in_shard or self.flat.grad is None else self._padded(holder)
        return self._padded(holder.grad)

    def fill(self, whole: torch.Tensor) -> None:
        own = self._cut(self._shard)
        own.copy_(whole.flatten()[self._span])

    @property
    def _shard(self) -> torch.Tensor:
        """Until the first forward pass, the flat parameter is itself the shard."""
        shard: torch.Tensor = vars(self.flat).get("_local_shard", self.flat)
        return shard

    @property
    def _place(self) -> Any:
        return required(self.flat, "_shard_param_infos")[self.position]

    @property
    def _span(self) -> slice:
        place = self._place
        return (
            slice(place.intra_param_start_idx, place.intra_param_end_idx + 1) if place.in_shard else slice(0)
        )

    def _cut(self, shard: torch.Tensor) -> torch.Tensor:
        place = self._place
        return shard.detach().narrow(0, place.offset_in_shard or 0, place.numel_in_shard or 0)

    def _padded(self, own: torch.Tensor) -> torch.Tensor:
        whole = torch.zeros(self.shape.numel(), dtype=own.dtype, device="cpu")
        if self._place.in_shard:
            whole[self._span] = own.detach().flatten().cpu()
        return whole.view(self.shape)


class Partition(NamedTuple):
    """A parameter of which DeepSpeed's ZeRO-3 has given each rank a flat piece."""

    parameter: Any
    rank: int

    @property
    def shape(self) -> torch.Size:
        shape: torch.Size = self.parameter.ds_shape
        return shape

    def values(self) -> torch.Tensor:
        """On the host, in the parameter's shape, with zeros where other ranks hold it."""
        whole = torch.zeros(self.shape, dtype=self._own.dtype, device="cpu")
        span = self._span_of(whole)
        span.copy_(self._own[: len(span)])
        return whole

    def fill(self, whole: torch.Tensor) -> None:
        span = self._span_of(whole)
        self._own[: len(span)].copy_(span)
        if self.parameter.shape == self.shape:  # A small one stays gathered.
            self.parameter.data.copy_(whole)

    @property
    def _own(self) -> torch.Tensor:
        own: torch.Tensor = self.parameter.ds_tensor.data
        return own

    def _span_of(self, whole: torch.Tensor) -> torch.Tensor:
        """The last ranks' pieces end in padding."""
        start = len(self._own) * self.rank
        return whole.view(-1)[start : start + len(self._own)]


def partition_of(tensor: Any) -> Partition | None:
    if getattr(tensor, "ds_tensor", None) is None:
        return None
    return Partition(tensor, dist.get_rank(tensor.ds_process_group))


def flat_members(wrapper: nn.Module) -> list[FlatMember]:
    """Empty for anything but an FSDP1 wrapper. A shared parameter comes once for each of its names."""
    handle = vars(wrapper).get("_handle") if "_fsdp_wrapped_module" in wrapper._modules else None
    if handle is None:
        return []
    flat = handle.flat_param
    members = {}
    for position, info in enumerate(required(flat, "_param_infos")):
        members[info.module, info.param_name] = FlatMember(info.module, info.param_name, flat, position)
    for info in required(flat, "_shared_param_infos"):
        position = members[info.prim_module, info.prim_param_name].position
        members[info.module, info.param_name] = FlatMember(info.module, info.param_name, flat, position)
    return list(members.values())


def own_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """Parameters, then buffers, with every name of a tied one and without FSDP1's flat parameter."""
    tensors = {**module._parameters, **module._buffers}
    return {name: tensor for name, tensor in tensors.items() if tensor is not None and name != "_flat_param"}


def is_dtensor(tensor: torch.Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: Any) -> LocalPart | None:
    """None for a tensor whose numbers cannot be read, such as a meta or a quantized one."""
    weight = None
    if is_dtensor(tensor):
        for dimension, placement in enumerate(tensor.placements):
            if placement.is_partial():
                is_mean = placement.reduce_op == "avg"
                weight = (weight or 1.0) / (tensor.device_mesh.size(dimension) if is_mean else 1)
        tensor = required(tensor, "_local_tensor")
    if type(tensor).__name__ == "AsyncCollectiveTensor":
        tensor = tensor.trigger_wait()
    if nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        return None
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return None
    if torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python):
        return None
    with torch._C.DisableTorchFunctionSubclass():
        return LocalPart(tensor.data, weight)
