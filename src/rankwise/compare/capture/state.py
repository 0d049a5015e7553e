"""One parameter or buffer, wherever its values and its gradient are kept."""

from dataclasses import dataclass, field

import torch
from torch import nn

from rankwise._torch.training.shards import FlatMember, Partition, is_dtensor, local_part, own_tensors
from rankwise.compare.capture.draws import weights_for
from rankwise.compare.capture.tensors import summarise
from rankwise.compare.recording import Summary, TensorPlace
from rankwise.support.frames import Line


@dataclass(eq=False)
class State:
    places: list[TensorPlace]
    tensor: torch.Tensor
    """As an optimizer would be given it."""
    module: nn.Module | None = None
    member: FlatMember | None = None
    partition: Partition | None = None
    made_at: Line | None = None
    last_values: Summary | None = None
    settings: dict[str, str] = field(default_factory=dict)
    """Those of the optimizer that holds it in the present step."""

    @property
    def name(self) -> str:
        return self.places[0].name

    @property
    def is_parameter(self) -> bool:
        return self.places[0].is_parameter

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return tuple(self._flattened.shape if self._flattened else self.tensor.shape)

    @property
    def _flattened(self) -> FlatMember | Partition | None:
        return self.member or self.partition

    def refresh(self, optimized: set[int]) -> None:
        """Follow the module to a new tensor, unless that is a passing one such as FSDP2's gathered copy."""
        if self.module is None or self.member is not None:
            return
        present = own_tensors(self.module).get(self.places[0].attribute)
        is_lasting = id(self.tensor) in optimized or (self.is_parameter and is_dtensor(self.tensor))
        if present is not None and (id(present) in optimized or not is_lasting):
            self.tensor = present

    def values(self) -> Summary | None:
        return summarise(self._flattened.values(), "padded") if self._flattened else summarise(self.tensor)

    def gradient(self) -> Summary | None:
        """Zeros stand for a gradient of None."""
        if self.member is not None:
            gradient = self.member.gradient()
            return summarise(self.member.values().zero_() if gradient is None else gradient, "padded")
        if self.tensor.grad is not None:
            return summarise(self.tensor.grad)
        part = local_part(self.tensor)
        if part is None:
            return None
        return summarise(torch.zeros((), dtype=part.values.dtype, device="cpu").expand(part.values.shape))

    def replace_weights(self, name: str, shape: tuple[int, ...], rank: int) -> None:
        """Take this rank's part of the weights that `name` stands for in the reference."""
        whole = weights_for(name, shape)
        own_shape = self.whole_shape
        if len(own_shape) != len(shape):
            return
        for axis, (own, length) in enumerate(zip(own_shape, shape, strict=True)):
            if 0 < own < length:  # Cut by hand. Neighbouring ranks are the usual holders of its parts.
                whole = whole.chunk(length // own, axis)[rank % (length // own)]
        if whole.shape != own_shape:
            return
        if self._flattened is not None:
            self._flattened.fill(whole)
            return
        if is_dtensor(self.tensor):
            from torch.distributed.tensor import distribute_tensor

            mesh, placements = self.tensor.device_mesh, self.tensor.placements  # type: ignore[attr-defined]
            whole = distribute_tensor(whole, mesh, placements, src_data_rank=None)
        target, source = local_part(self.tensor), local_part(whole)
        if target is not None and source is not None:
            target.values.copy_(source.values)
