"""One call as its rank sees it, and how its tensors are described to the matcher."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import msgspec
import torch

from rankwise.records.comm import NO_RANK, Origin, TensorInfo
from rankwise.sanitize.capture.groups import Group
from rankwise.sanitize.capture.regions import is_dense
from rankwise.sanitize.collectives import TRANSFERS, Collective, Payload, Who, collective_named
from rankwise.sanitize.guesses.call_sites import CallSite
from rankwise.support.frames import Line, Route

_DTYPES = {value: str(value)[6:] for value in vars(torch).values() if isinstance(value, torch.dtype)}

Infos = tuple[TensorInfo, ...]


class Communicator(NamedTuple):
    """It runs its calls one after the other."""

    group: Group
    backend: str
    peer: int
    """`NO_RANK` for the one of the whole group."""


Link = tuple[Communicator, str, int]
"""One direction to one peer, or with no operation and no peer, the rings that collectives use."""


class Queuing(msgspec.Struct, eq=False):
    """Where a call stands on the device."""

    communicator: Communicator
    device: torch.device
    stream: Hashable
    """The current one when the call was made."""
    on_stream: bool
    """That stream waits for the call with no wait()."""
    after: tuple[int, ...]
    batch: int
    is_connecting: bool
    new_link: Link | None
    """Set for the first call on a link. Outside a batch, NCCL returns from it only once it is answered."""


class Call(msgspec.Struct, eq=False):
    """It holds no tensor, so it may outlive them. A dataclass would take several times as long to make."""

    id: int
    op: str
    group: Group | None
    backend: str
    site: CallSite
    origin: Origin
    blocking: bool = False
    peer: int = NO_RANK
    waited: bool = False
    queuing: Queuing | None = None
    """None where the host itself communicates."""

    @property
    def name(self) -> str:
        return self.origin.api or self.op

    @property
    def line(self) -> Line | None:
        return self.origin.lines[0] if self.origin.lines else None

    @property
    def route(self) -> Route | None:
        return self.origin.route

    @property
    def is_transfer(self) -> bool:
        return self.op in TRANSFERS

    @property
    def collective(self) -> Collective:
        return collective_named(self.op)

    def is_queued_behind(self, other: "Call") -> bool:
        """Whether one communicator runs `other` first, and this call only afterwards."""
        if self.queuing is None or other.queuing is None:
            return False
        is_later = self.queuing.batch > other.queuing.batch
        return is_later and self.queuing.communicator == other.queuing.communicator

    def shares_order_with(self, other: "Call") -> bool:
        same = self.group is other.group and self.backend == other.backend
        return same and not self.is_transfer and not other.is_transfer


def info(tensor: torch.Tensor, *, strides: bool = True) -> TensorInfo:
    dtype, shape = _DTYPES.get(tensor.dtype) or str(tensor.dtype), tuple(tensor.shape)
    if tensor.layout is not torch.strided:
        return TensorInfo(f"sparse {dtype}", shape)
    if strides and not tensor.is_contiguous():
        return TensorInfo(dtype, shape, tensor.stride())
    return TensorInfo(dtype, shape)


def _listed(tensor: torch.Tensor, strides: bool) -> TensorInfo:
    """A tensor with gaps is allowed in a list only where the backend packs it."""
    described = info(tensor, strides=strides)
    packed = described.strides and not is_dense(described.shape, described.strides)
    return info(tensor, strides=False) if packed else described


def show(tensor: torch.Tensor) -> str:
    described = info(tensor)
    return f"{described} strides {described.strides}" if described.strides else str(described)


def describe(
    collective: Collective,
    inputs: list[torch.Tensor],
    outputs: list[torch.Tensor],
    members: int,
    splits: Sequence[list[int]],
) -> tuple[Infos, Infos]:
    """The `inputs` and `outputs` of the call's event."""
    payload = collective.payload
    is_copied_by_element = collective.gathers and (collective.packs_outputs or inputs[0].is_cpu)
    strides = not is_copied_by_element
    if payload is Payload.MESSAGE and collective.senders is Who.NOBODY:
        return (), (info(outputs[0]),)
    if payload in (Payload.SAME, Payload.MESSAGE):
        return tuple([info(tensor, strides=strides) for tensor in inputs]), ()
    if payload is Payload.LIST:
        sent = [_listed(tensor, strides) for tensor in inputs]
        received = [_listed(tensor, strides) for tensor in outputs]
        return _folded(sent), _folded(received)
    if payload is Payload.ROWS:
        output_splits, input_splits = splits
        return _pieces(inputs[0], input_splits, members), _pieces(outputs[0], output_splits, members)
    return (), ()


def _folded(infos: Sequence[TensorInfo]) -> Infos:
    return tuple(infos[:1] if len(set(infos)) == 1 else infos)


def _pieces(tensor: torch.Tensor, splits: Sequence[int], members: int) -> Infos:
    whole = info(tensor)
    if not whole.shape or (not splits and whole.shape[0] % members):
        return (TensorInfo(whole.dtype, (math.prod(whole.shape) // members,)),)
    rows = splits or [whole.shape[0] // members]
    return _folded([TensorInfo(whole.dtype, (count, *whole.shape[1:]), whole.strides) for count in rows])
