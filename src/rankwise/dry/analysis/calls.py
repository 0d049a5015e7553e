"""Reads one rank's communication: how much a step moves, and which other ranks are worth running."""

import functools
import math
import re
from collections import Counter
from collections.abc import Sequence

from rankwise.records import comm
from rankwise.records.dry import Traffic
from rankwise.sanitize.collectives import TRANSFERS, Payload, collective_named

_Key = tuple[str, str]
"""A group and a kind of call."""


class CallLog:
    def __init__(self, size: int) -> None:
        self.groups: dict[str, tuple[str, Sequence[int]]] = {}
        """The label and the members of each that the rank has used."""
        self.peers: set[int] = set()
        """Those that it sends to or receives from."""
        self.is_stalled = False
        self._size = size
        self._this_step: tuple[Counter[_Key], Counter[_Key]] = (Counter(), Counter())
        self._earlier_steps: list[tuple[Counter[_Key], Counter[_Key]]] = []

    def add(self, event: comm.Event) -> None:
        if isinstance(event, comm.GroupUsed):
            self.groups[event.group] = (event.label, event.members or range(self._size))
        elif isinstance(event, comm.Stalled):
            self.is_stalled = bool(event.waits)
        elif isinstance(event, comm.CommEvent) and event.op != "new_group":
            self.is_stalled = False
            calls, sizes = self._this_step
            calls[event.group, event.op] += 1
            sizes[event.group, event.op] += _whole_bytes(event, len(self.groups[event.group][1]))
            if event.op in TRANSFERS and event.peer != comm.NO_RANK:
                self.peers.add(event.peer)

    def begin_step(self) -> None:
        self._earlier_steps.append(self._this_step)
        self._this_step = (Counter(), Counter())

    def traffic(self) -> tuple[Traffic, ...]:
        """Of the quietest whole step, since one may have saved a checkpoint. Largest first."""
        steps = self._earlier_steps[1:] or self._earlier_steps or [self._this_step]
        calls, sizes = min(steps, key=lambda step: step[1].total())
        return tuple(
            Traffic(self.groups[group][0], len(self.groups[group][1]), op, calls[group, op], size)
            for (group, op), size in sizes.most_common()
        )


def _whole_bytes(event: comm.CommEvent, members: int) -> int:
    collective = collective_named(event.op)
    sides = [sum(map(_bytes_of, tensors)) for tensors in (event.inputs, event.outputs)]
    if collective.has_parts:
        # A list of tensors that are all alike is given as one.
        longest = max(len(event.inputs), len(event.outputs))
        return max(sides) * (members if longest == 1 else 1)
    is_gathered = collective.gathers and collective.payload is Payload.SAME
    return max(sides) * (members if is_gathered else 1)


def _bytes_of(tensor: comm.TensorInfo) -> int:
    return math.prod(tensor.shape) * _item_size(tensor.dtype)


@functools.cache
def _item_size(dtype: str) -> int:
    bits = re.search(r"\d+", dtype)
    return max(int(bits[0]) // 8, 1) if bits else 1
