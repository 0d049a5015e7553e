"""Reduce ops and dtypes."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from rankwise._torch.comm.collectives import premul_sum
from rankwise.devices.capability_names import NAMES_BY_TOPIC
from rankwise.devices.conformance.place import Place, Probe, expect

_COMBINE: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "sum": operator.add,
    "product": operator.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": operator.and_,
    "bor": operator.or_,
    "bxor": operator.xor,
}


def _operands(place: Place, dtype: torch.dtype) -> list[torch.Tensor]:
    """Each rank's, on the host. Every op gives another result, and none is rounded at any world size."""
    rows = [[6, 3, 5, 1], [3, 5, 12, 2], *([[1, 1, 1, 1]] * place.size)]
    return [torch.tensor(row, dtype=dtype) for row in rows[: place.size]]


def _reduce(place: Place, operands: list[torch.Tensor], op: Any) -> torch.Tensor:
    tensor = operands[place.rank].to(place.device, copy=True)
    dist.all_reduce(tensor, op)
    return tensor


def _reduce_op(name: str, place: Place) -> None:
    operands = _operands(place, torch.int32 if name.startswith("b") else torch.float32)
    reduced = _reduce(place, operands, getattr(dist.ReduceOp, name.upper()))
    expect(reduced, functools.reduce(_COMBINE[name], operands))


def _avg(place: Place) -> None:
    operands = _operands(place, torch.float32)
    # Rounded, because a backend may divide before it adds.
    total = (_reduce(place, operands, dist.ReduceOp.AVG) * place.size).round(decimals=1)
    expect(total, torch.stack(operands).sum(0))


def _premul_sum(place: Place) -> None:
    operands = _operands(place, torch.float32)
    expect(_reduce(place, operands, premul_sum(0.5)), torch.stack(operands).sum(0) / 2)


def _dtype(name: str, place: Place) -> None:
    """A broadcast and a sum, of numbers that even eight bits hold exactly."""
    dtype = getattr(torch, name)
    rows = torch.tensor([[1, 0, 2, 0], [2, 1, 0, 0], *([[0, 0, 0, 0]] * place.size)])[: place.size]
    numbers = rows * (1 + 2j) if dtype.is_complex else rows
    operands = list(numbers.to(dtype))
    tensor = operands[place.rank].to(place.device, copy=True)
    dist.broadcast(tensor, 0)
    expect(tensor, operands[0])
    expect(_reduce(place, operands, dist.ReduceOp.SUM), numbers.sum(0).to(dtype))


PROBES: dict[str, Probe] = {
    **{name: functools.partial(_reduce_op, name) for name in _COMBINE},
    "avg": _avg,
    "premul_sum": _premul_sum,
    **{name: functools.partial(_dtype, name) for name in NAMES_BY_TOPIC["dtypes"]},
}
