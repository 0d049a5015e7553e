"""One call as its rank sees it, and how its tensors are described to the matcher."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from rankwise.records.comm import NO_RANK, Origin, TensorInfo
from rankwise.sanitize.capture.groups import Group
from rankwise.sanitize.capture.regions import is_dense
from rankwise.sanitize.guesses.call_sites import CallSite
from rankwise.support.frames import Line

_DTYPES = {value: str(value)[6:] for value in vars(torch).values() if isinstance(value, torch.dtype)}
_GATHERS = ("all_gather", "all_gather_into_tensor", "all_gather_coalesced", "gather", "gather_into_tensor")
_SAME_INPUTS = {
    "all_reduce",
    "reduce",
    "broadcast",
    "all_gather_into_tensor",
    "all_gather_coalesced",
    "gather_into_tensor",
    "reduce_scatter_tensor",
}
_LISTS = {"all_gather", "gather", "scatter", "reduce_scatter", "all_to_all"}

Infos = tuple[TensorInfo, ...]


@dataclass(slots=True, eq=False)
class Call:
    """It holds no tensor, so it may outlive them."""

    id: int
    op: str
    group: Group | None
    backend: str
    site: CallSite
    origin: Origin
    blocking: bool = False
    peer: int = NO_RANK
    waited: bool = False

    @property
    def name(self) -> str:
        return self.origin.api or self.op

    @property
    def line(self) -> Line | None:
        return self.origin.lines[0] if self.origin.lines else None

    @property
    def is_transfer(self) -> bool:
        return self.op in ("send", "recv")

    def shares_order_with(self, other: "Call") -> bool:
        same = self.group is other.group and self.backend == other.backend
        return same and not self.is_transfer and not other.is_transfer


def accesses(
    op: str, inputs: list[torch.Tensor], outputs: list[torch.Tensor], is_root: bool
) -> tuple[Sequence[torch.Tensor], Sequence[torch.Tensor]]:
    """What this rank's part of the call reads, and what it writes."""
    if op == "all_reduce":
        return inputs, outputs
    if op in ("barrier", "monitored_barrier"):
        return (), ()
    if op == "send" or (op == "broadcast" and is_root) or (op == "gather_into_tensor" and not is_root):
        return inputs, ()
    return ((), outputs) if op in ("recv", "broadcast") else (inputs, outputs)


def info(tensor: torch.Tensor, *, strides: bool = True) -> TensorInfo:
    dtype, shape = _DTYPES.get(tensor.dtype) or str(tensor.dtype), tuple(tensor.shape)
    if tensor.layout is not torch.strided:
        return TensorInfo(f"sparse {dtype}", shape)
    return TensorInfo(dtype, shape, tensor.stride() if strides and not tensor.is_contiguous() else None)


def _listed(tensor: torch.Tensor, strides: bool) -> TensorInfo:
    """A tensor with gaps is allowed in a list only where the backend packs it."""
    described = info(tensor, strides=strides)
    packed = described.strides and not is_dense(described.shape, described.strides)
    return info(tensor, strides=False) if packed else described


def show(tensor: torch.Tensor) -> str:
    described = info(tensor)
    return f"{described} strides {described.strides}" if described.strides else str(described)


def describe(
    op: str,
    inputs: list[torch.Tensor],
    outputs: list[torch.Tensor],
    members: int,
    splits: Sequence[list[int]],
) -> tuple[Infos, Infos]:
    """The `inputs` and `outputs` of the call's event."""
    if op == "all_reduce" and len(inputs) == 1:
        return (info(inputs[0]),), ()
    # On the host, gathers copy element by element. So do all backends for a list of gathered tensors.
    strides = op not in _GATHERS or (op != "all_gather" and not inputs[0].is_cpu)
    if op in _SAME_INPUTS or op == "send":
        return tuple([info(tensor, strides=strides) for tensor in inputs]), ()
    if op == "recv":
        return (), (info(outputs[0]),)
    if op in _LISTS:
        sent, received = ([_listed(tensor, strides) for tensor in side] for side in (inputs, outputs))
        return _folded(sent), _folded(received)
    if op == "all_to_all_single":
        return _pieces(inputs[0], splits[1], members), _pieces(outputs[0], splits[0], members)
    return (), ()


def _folded(infos: Sequence[TensorInfo]) -> Infos:
    return tuple(infos[:1] if len(set(infos)) == 1 else infos)


def _pieces(tensor: torch.Tensor, splits: Sequence[int], members: int) -> Infos:
    whole = info(tensor)
    if not whole.shape or (not splits and whole.shape[0] % members):
        return (TensorInfo(whole.dtype, (math.prod(whole.shape) // members,)),)
    rows = splits or [whole.shape[0] // members]
    return _folded([TensorInfo(whole.dtype, (count, *whole.shape[1:]), whole.strides) for count in rows])
