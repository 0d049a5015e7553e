"""Names the variables that hold tensors, for allocations that were made with no stack recorded."""

import dis
import itertools
import traceback
from collections import deque
from types import FrameType
from typing import Any

import torch

from rankwise._torch.tensors.storages import address_of, gradients_of, storages_of
from rankwise.memory.analysis.origin import Provenance
from rankwise.support.frames import Owner, Route, owner_of

_ITEMS_SEARCHED = 100_000


def holders_in_traceback(error: BaseException, device: torch.device) -> dict[int, Provenance]:
    """By address. The outermost frame wins, since inner ones mostly borrow their tensors."""
    holders: dict[int, Provenance] = {}
    for frame, line in traceback.walk_tb(error.__traceback__):
        if owner_of(frame.f_code.co_filename) is not Owner.USER:
            continue
        assigned = _assigning_lines(frame, line)
        for name, value in list(frame.f_locals.items()):
            origin = Provenance(
                Route((frame.f_code.co_filename, assigned.get(name, line))), what=f"held by `{name}`"
            )
            for storage in storages_of(_tensors_in(value)):
                if storage.device == device:
                    holders.setdefault(address_of(storage), origin)
    return holders


def _assigning_lines(frame: FrameType, before: int) -> dict[str, int]:
    """The last line above the failing one that assigns each name."""
    starts = dict(dis.findlinestarts(frame.f_code))
    line, lines = frame.f_code.co_firstlineno, {}
    for instruction in dis.get_instructions(frame.f_code):
        line = starts.get(instruction.offset) or line
        if (
            instruction.opname in ("STORE_FAST", "STORE_NAME", "STORE_DEREF", "STORE_GLOBAL")
            and line <= before
        ):
            lines[instruction.argval] = line
    return lines


def _tensors_in(value: Any) -> list[Any]:
    kind = type(value)  # isinstance() would wake lazy modules and proxies.
    if issubclass(kind, torch.Tensor):
        return [value, *gradients_of([value])]
    if issubclass(kind, list | tuple | dict | deque):
        items = itertools.islice(value.values() if issubclass(kind, dict) else value, _ITEMS_SEARCHED)
        return [item for item in items if issubclass(type(item), torch.Tensor)]
    if issubclass(kind, torch.nn.Module) and "_modules" in vars(value):
        return [*value.parameters(), *value.buffers(), *gradients_of(value.parameters())]
    if issubclass(kind, torch.optim.Optimizer):
        return [tensor for state in getattr(value, "state", {}).values() for tensor in _tensors_in(state)]
    return []
