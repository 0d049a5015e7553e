"""Names the variables that held tensors when memory ran out. The error's traceback keeps them alive."""

import dis
import itertools
import traceback
from collections import deque
from collections.abc import Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from rankwise._torch.tensors.storages import address_of, gradients_of, storages_of
from rankwise.memory.analysis.origin import Provenance
from rankwise.memory.analysis.purposes import Purpose
from rankwise.memory.analysis.trace import NEVER, Trace
from rankwise.support.frames import Line, Owner, Route, owner_of

_OBJECTS_SEARCHED = 200_000
_DEEPEST = 6


class _Holder(NamedTuple):
    name: str
    """Such as `trainer.metric.predictions`."""
    line: Line
    """Where its variable was last assigned."""
    purpose: Purpose = Purpose.UNKNOWN


def frames_of(error: BaseException) -> list[tuple[FrameType, int]]:
    """Outermost first, and on into the errors that it was raised from."""
    frames: list[tuple[FrameType, int]] = []
    seen = set()
    cause: BaseException | None = error
    while cause is not None and id(cause) not in seen:
        seen.add(id(cause))
        frames += traceback.walk_tb(cause.__traceback__)
        cause = cause.__cause__
    return frames


def name_holders(trace: Trace, error: BaseException, device: torch.device) -> None:
    """Adds its holder to the origin of each allocation that is still alive."""
    holders = _holders(error, device)
    origins = list(trace.origins)
    numbers: dict[tuple[int, _Holder], int] = {}
    for row in np.flatnonzero(trace.freed == NEVER).tolist():
        holder = holders.get(int(trace.address[row]))
        if holder is None:
            continue
        key = (int(trace.origin[row]), holder)
        if key not in numbers:
            numbers[key] = len(origins)
            origins.append(_with_holder(origins[key[0]], holder))
        trace.origin[row] = numbers[key]
    trace.origins = origins


def _with_holder(origin: Provenance, holder: _Holder) -> Provenance:
    if holder.purpose is not Purpose.UNKNOWN:
        origin = origin._replace(purpose=holder.purpose, what=holder.purpose.words)
    what = ", ".join(filter(None, [origin.what, f"held by `{holder.name}`"]))
    return origin._replace(route=origin.route or Route(holder.line), what=what, holder=holder.name)


def _holders(error: BaseException, device: torch.device) -> dict[int, _Holder]:
    """By address. The shortest way to a tensor wins, then the outermost frame: inner ones mostly borrow."""
    queue: deque[tuple[Any, _Holder, int]] = deque()
    for frame, line in frames_of(error):
        path = frame.f_code.co_filename
        if owner_of(path) is Owner.USER:
            assigned = _assigning_lines(frame, line)
            for name, value in list(frame.f_locals.items()):
                if not name.startswith("__"):
                    queue.append((value, _Holder(name, (path, assigned.get(name, line))), 0))
    holders: dict[int, _Holder] = {}
    seen: dict[int, object] = {}  # Holds each object, so that its id is not used again.
    while queue and len(seen) < _OBJECTS_SEARCHED:
        value, holder, depth = queue.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        for storage in storages_of(_own_tensors(value)):
            if storage.device == device:
                holders.setdefault(address_of(storage), holder)
        if depth < _DEEPEST:
            room = max(0, _OBJECTS_SEARCHED - len(queue))
            queue.extend((*member, depth + 1) for member in itertools.islice(_members(value, holder), room))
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


def _own_tensors(value: Any) -> list[Any]:
    """A container's are its own, and a model's are all its parameters."""
    kind = type(value)  # isinstance() would wake lazy modules and proxies.
    if issubclass(kind, torch.Tensor):
        return [value, *gradients_of([value])]
    if issubclass(kind, torch.nn.Module) and "_modules" in vars(value):
        return [*value.parameters(), *value.buffers(), *gradients_of(value.parameters())]
    if issubclass(kind, torch.optim.Optimizer):
        return [tensor for state in getattr(value, "state", {}).values() for tensor in _own_tensors(state)]
    return [item for item in _items(value) if issubclass(type(item), torch.Tensor)]


def _items(value: Any) -> list[Any]:
    """Read past any methods of a subclass, since none of the program's code may run."""
    if issubclass(type(value), dict):
        return list(itertools.islice(dict.values(value), _OBJECTS_SEARCHED))
    for container in (list, tuple, deque):
        if issubclass(type(value), container):
            return list(itertools.islice(container.__iter__(value), _OBJECTS_SEARCHED))
    return []


def _members(value: Any, holder: _Holder) -> Iterator[tuple[Any, _Holder]]:
    kind = type(value)
    if issubclass(kind, torch.Tensor | ModuleType | FunctionType | type):
        return
    for item in _items(value):
        if not issubclass(type(item), torch.Tensor | int | float | str):
            yield item, holder
    try:
        attributes = dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return
    if issubclass(kind, torch.nn.Module):
        attributes |= attributes.pop("_modules", {})
    for name, member in attributes.items():
        is_outputs = name == "output_chunks" and _is_pipeline_stage(kind)
        purpose = Purpose.PIPELINE_OUTPUTS if is_outputs else holder.purpose
        yield member, _Holder(f"{holder.name}.{name}", holder.line, purpose)


def _is_pipeline_stage(kind: type) -> bool:
    return any(base.__module__.startswith("torch.distributed.pipelining") for base in kind.__mro__)
