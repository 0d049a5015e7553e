"""Turns an allocator snapshot, in the schema that CUDA and XPU share, into a trace for each device.

A trace is a ring buffer that may start midway. What was alive before it is whatever it frees without
having allocated, and whatever is among the final blocks without having been allocated in it.
"""

import contextlib
import gc
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rankwise.memory.analysis.origin import Backward, Provenance, Stack, read_stack
from rankwise.memory.analysis.trace import NEVER, FailedAllocation, Numbers, Trace
from rankwise.records.memory import Fragmentation

Entry = Mapping[str, Any]
BackwardAt = Callable[[Numbers], Sequence[Backward | None]]
"""What autograd was doing at each of these times."""

MAX_BLOCK_BYTES = 2**48
_ADDRESS_MASK = 2**63 - 1  # Addresses on XPU have the top bit set.

# The first three are the stages of a block's life, in order.
_ALLOC, _FREE, _RELEASE, _RESERVE, _UNRESERVE, _FAIL, _OTHER = range(7)
_ACTIONS = {
    "alloc": _ALLOC,
    "free": _FREE,
    "free_requested": _FREE,
    "free_completed": _RELEASE,
    "segment_alloc": _RESERVE,
    "segment_map": _RESERVE,
    "segment_free": _UNRESERVE,
    "segment_unmap": _UNRESERVE,
    "oom": _FAIL,
}


class DeviceHistory(NamedTuple):
    trace: Trace
    reserved: Numbers
    """At each position."""
    fragmentation: Fragmentation


class _Blocks(NamedTuple):
    """The columns of a `Trace`, less the origins."""

    address: Numbers
    size: Numbers
    born: Numbers
    freed: Numbers
    released: Numbers


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """The collector would walk a snapshot's millions of containers again and again, and free none."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def replay_snapshot(snapshot: Entry, backward_at: BackwardAt | None = None) -> dict[int, DeviceHistory]:
    """By index, for the devices that were used."""
    segments: defaultdict[int, list[Entry]] = defaultdict(list)
    for segment in snapshot["segments"]:
        segments[int(segment.get("device", 0))].append(segment)
    traces = {index: events for index, events in enumerate(snapshot.get("device_traces") or ()) if events}
    return {
        index: _replay(traces.get(index, ()), segments[index], backward_at)
        for index in sorted(segments.keys() | traces.keys())
    }


class _Origins:
    """Numbers each distinct stack, and reads it once."""

    def __init__(self) -> None:
        self.all = [Provenance()]
        self._stacks: list[Stack] = []
        self._stack_numbers: dict[Hashable, int] = {}
        self._numbers: dict[tuple[int, int], int] = {}

    def number(self, frames: Sequence[Entry] | None, backward: Backward | None = None) -> int:
        key = (self._stack_number(frames or ()), id(backward))
        if (number := self._numbers.get(key)) is None:
            number = self._numbers[key] = len(self.all)
            self.all.append(read_stack(self._stacks[key[0]], backward))
        return number

    def _stack_number(self, frames: Sequence[Entry]) -> int:
        """Equal stacks mostly share their list or its dicts, so identity is tried before content."""
        known = self._stack_numbers
        if (number := known.get(id(frames))) is not None:
            return number
        identities = tuple(map(id, frames))
        if (number := known.get(identities)) is not None:
            return number
        stack = tuple(
            (str(frame.get("filename", "")), int(frame.get("line") or 0), str(frame.get("name", "")))
            for frame in frames
        )
        if (number := known.get(stack)) is None:
            number = known[stack] = known[identities] = known[id(frames)] = len(self._stacks)
            self._stacks.append(stack)
        return number


def _replay(
    events: Sequence[Entry], segments: Sequence[Entry], backward_at: BackwardAt | None
) -> DeviceHistory:
    names = map(operator.itemgetter("action"), events)
    actions = np.fromiter(map(_ACTIONS.get, names, itertools.repeat(_OTHER)), np.int64, len(events))
    times, origins = _times(events), _Origins()

    def origins_at(positions: Numbers) -> list[int]:
        stacks = (events[position - 1].get("frames") for position in positions.tolist())
        backwards = backward_at(times[positions]) if backward_at else itertools.repeat(None)
        return list(map(origins.number, stacks, backwards))

    blocks = list(_blocks_in_use(segments))
    held = [address for address, block in blocks if block["state"] != "active_allocated"]
    traced = _traced_blocks(events, actions, held)
    origin = np.zeros_like(traced.born)
    origin[traced.born > 0] = origins_at(traced.born[traced.born > 0])
    deferred = np.flatnonzero((traced.freed > 0) & (traced.released > traced.freed + 1))
    freers = [origins.all[number] for number in origins_at(traced.freed[deferred])]
    failed = np.flatnonzero(actions == _FAIL) + 1
    failures = [
        _failure(position, events[position - 1], origins.all[number])
        for position, number in zip(failed.tolist(), origins_at(failed), strict=True)
    ]

    known = set(traced.address[traced.released == NEVER].tolist())
    older = (
        np.array([_older_block(*block, origins) for block in blocks if block[0] not in known], np.int64)
        .reshape(-1, 6)
        .T
    )
    address, size, born, freed, released, origin = np.concatenate(
        [np.stack([*traced, origin]), older], axis=1
    )
    for impossible in size[(size < 0) | (size >= MAX_BLOCK_BYTES)]:
        raise ValueError(f"a block of {impossible} bytes")
    freed_by = dict(zip(deferred.tolist(), freers, strict=True))
    trace = Trace(address, size, origin, born, freed, released, times, origins.all, freed_by, failures)
    cache = _fragmentation(segments)
    return DeviceHistory(trace, np.maximum(_reserved(events, actions, cache), trace.active), cache)


def _column(events: Sequence[Entry], key: str, dtype: type = np.int64) -> Numbers:
    return np.fromiter(map(operator.itemgetter(key), events), dtype, len(events))


def _traced_blocks(events: Sequence[Entry], actions: Numbers, held: list[int]) -> _Blocks:
    """Sorted by address, the events fall into lives: a new one starts wherever the stage does not advance."""
    is_chosen = actions <= _RELEASE
    chosen = list(itertools.compress(events, is_chosen.tolist()))
    addresses = _column(chosen, "addr", np.uint64).view(np.int64) & _ADDRESS_MASK
    order = np.argsort(addresses, kind="stable")
    addresses, stages, positions = (
        addresses[order],
        actions[is_chosen][order],
        np.flatnonzero(is_chosen)[order] + 1,
    )
    has_both_halves = _has_both_halves(addresses, stages, held)
    if not has_both_halves:
        stages = np.minimum(stages, _FREE)
    is_first = (np.diff(addresses, prepend=-1) != 0) | (np.diff(stages, prepend=_RELEASE) <= 0)
    address, row = addresses[is_first], np.cumsum(is_first) - 1

    # A life whose end is missing is over when its address is next used, if ever.
    next_use = np.where(np.diff(address, append=-1) == 0, np.roll(positions[is_first], -1), NEVER)
    born, freed, released = np.zeros_like(address), next_use, next_use.copy()
    for column, stage in ((born, _ALLOC), (freed, _FREE), (released, _RELEASE)):
        column[row[stages == stage]] = positions[stages == stage]
    freed[stages[is_first] == _RELEASE] = 0
    freed = np.minimum(freed, released)
    size = _column(chosen, "size")[order][is_first]
    return _Blocks(address, size, born, freed, released if has_both_halves else freed)


def _has_both_halves(addresses: Numbers, stages: Numbers, held: list[int]) -> bool:
    """`skip_actions` can leave either half of each free out of a trace, and the oldest have only one."""
    if not (stages == _RELEASE).any():
        return bool(np.isin(addresses[stages == _FREE], held).all())
    skips_a_stage = (np.diff(addresses) == 0) & (np.diff(stages) == _RELEASE - _ALLOC)
    return bool((stages == _FREE).any() or not skips_a_stage.any())


def _blocks_in_use(segments: Sequence[Entry]) -> Iterator[tuple[int, Entry]]:
    """With their addresses, which old files leave out."""
    for segment in segments:
        offset = segment.get("address", 0)
        for block in segment["blocks"]:
            if block["state"] != "inactive":
                yield block.get("address", offset) & _ADDRESS_MASK, block
            offset += block["size"]


def _older_block(address: int, block: Entry, origins: _Origins) -> tuple[int, ...]:
    """The columns of `_Blocks`, then the origin. Old files keep the stack and the size in `history`."""
    made = block["history"][0] if block.get("history") else block
    size = block.get("requested_size") or made.get("real_size") or block["size"]
    freed = NEVER if block["state"] == "active_allocated" else 0
    return address, size, 0, freed, NEVER, origins.number(made.get("frames"))


def _failure(position: int, event: Entry, origin: Provenance) -> FailedAllocation:
    free = event.get("device_free")
    return FailedAllocation(position, int(event["size"]), None if free is None else int(free), origin)


def _times(events: Sequence[Entry]) -> Numbers:
    """The end of each event's microsecond: the operator that caused it began no later."""
    stamps = np.fromiter(map(operator.methodcaller("get", "time_us", 0), events), np.int64, len(events))
    times = np.where(stamps > 0, stamps * 1000 + 999, 0)
    # Threads can stamp events slightly out of order.
    return np.maximum.accumulate(np.append(times[:1] if len(times) else [0], times))


def _reserved(events: Sequence[Entry], actions: Numbers, cache: Fragmentation) -> Numbers:
    change = np.zeros(len(events) + 1, np.int64)
    for action, sign in ((_RESERVE, 1), (_UNRESERVE, -1)):
        indexes = np.flatnonzero(actions == action)
        change[indexes + 1] = sign * _column([events[index] for index in indexes.tolist()], "size")
    return np.cumsum(change) + (cache.reserved_bytes - int(change.sum()))


def _fragmentation(segments: Sequence[Entry]) -> Fragmentation:
    reserved = free = trapped = largest = 0
    for segment in segments:
        gaps = [int(block["size"]) for block in segment["blocks"] if block["state"] == "inactive"]
        reserved += int(segment["total_size"])
        free += sum(gaps)
        largest = max([largest, *gaps])
        if len(gaps) < len(segment["blocks"]) and not segment.get("is_expandable"):
            trapped += sum(gaps)
    return Fragmentation(
        reserved_bytes=reserved, free_bytes=free, trapped_bytes=trapped, largest_free_block_bytes=largest
    )
