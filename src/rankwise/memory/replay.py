"""Turns an allocator snapshot, in the schema that CUDA and XPU share, into a trace for each device."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rankwise.memory.origin import Backward, Origin, Stack, read_stack
from rankwise.memory.trace import NEVER, Failure, Numbers, Trace
from rankwise.records.memory import Fragmentation

Entry = Mapping[str, Any]
BackwardAt = Callable[[int], Backward | None]
"""What autograd was doing at a time in nanoseconds."""

MAX_BLOCK_BYTES = 2**48
_RESERVING = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}


class DeviceHistory(NamedTuple):
    trace: Trace
    reserved: Numbers
    """At each position."""
    fragmentation: Fragmentation


def replay_snapshot(snapshot: Entry, backward_at: BackwardAt | None = None) -> dict[int, DeviceHistory]:
    """By index, for the devices that were used."""
    segments: defaultdict[int, list[Entry]] = defaultdict(list)
    for segment in snapshot["segments"]:
        segments[int(segment.get("device", 0))].append(segment)
    traces = {index: events for index, events in enumerate(snapshot.get("device_traces") or ()) if events}
    return {
        index: _Replay(backward_at).run(traces.get(index, ()), segments[index])
        for index in sorted(segments.keys() | traces.keys())
    }


class _Origins:
    """Numbers each distinct stack, and reads it once."""

    def __init__(self) -> None:
        self.all = [Origin()]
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


class _Replay:
    """A trace is a ring buffer that may start midway.

    What was alive before it is whatever it frees without having allocated, and whatever is among the
    final blocks without having been allocated in it.
    """

    def __init__(self, backward_at: BackwardAt | None) -> None:
        self._backward_at = backward_at
        self._origins = _Origins()
        self._address, self._size, self._origin = array("q"), array("q"), array("q")
        self._born, self._freed, self._released = array("q"), array("q"), array("q")
        self._live: dict[int, int] = {}
        self._pending: dict[int, tuple[int, Entry]] = {}
        self._freed_by: dict[int, Origin] = {}
        self._failures: list[Failure] = []

    def run(self, events: Sequence[Entry], segments: Sequence[Entry]) -> DeviceHistory:
        actions = {event["action"] for event in events}
        # Either half of a free may be left out of the trace, and the oldest traces have only `free`.
        has_both = {"free_requested", "free_completed"} <= actions
        reserving = np.zeros(len(events) + 1, np.int64)
        for position, event in enumerate(events, 1):
            action = event["action"]
            if action == "alloc":
                self._allocate(event, position)
            elif action in ("free_requested", "free_completed", "free"):
                if action != "free_completed" or not has_both:
                    self._free(event, position)
                if action != "free_requested" or not has_both:
                    self._release(event, position)
            elif action in _RESERVING:
                reserving[position] = _RESERVING[action] * event["size"]
            elif action == "oom":
                origin = self._origins.all[self._origin_of(event)]
                free = event.get("device_free")
                self._failures.append(Failure(position, int(event["size"]), free and int(free), origin))
        self._add_final_blocks(segments)
        fragmentation = _fragmentation(segments)
        reserved = np.cumsum(reserving) + (fragmentation.reserved_bytes - int(reserving.sum()))
        trace = self._trace(events)
        return DeviceHistory(trace, np.maximum(reserved, trace.active), fragmentation)

    def _origin_of(self, event: Entry) -> int:
        backward = self._backward_at(_nanoseconds(event)) if self._backward_at else None
        return self._origins.number(event.get("frames"), backward)

    def _add(self, address: int, size: int, origin: int = 0, born: int = 0, freed: int = NEVER) -> int:
        if not 0 <= size < MAX_BLOCK_BYTES:
            raise ValueError(f"a block of {size} bytes")
        self._address.append(address & (2**63 - 1))  # Addresses on XPU have the top bit set.
        self._size.append(size)
        self._origin.append(origin)
        self._born.append(born)
        self._freed.append(freed)
        self._released.append(NEVER)
        return len(self._size) - 1

    def _allocate(self, event: Entry, position: int) -> None:
        address = event["addr"]
        if address in self._live:
            self._free(event, position)
        if address in self._pending:
            self._release(event, position)
        self._live[address] = self._add(address, event["size"], self._origin_of(event), position)

    def _free(self, event: Entry, position: int) -> None:
        address = event["addr"]
        row = self._live.pop(address) if address in self._live else self._add(address, event["size"])
        self._freed[row] = position
        self._pending[address] = (row, event)

    def _release(self, event: Entry, position: int) -> None:
        address = event["addr"]
        if address not in self._pending:
            self._released[self._add(address, event["size"], freed=0)] = position
            return
        row, request = self._pending.pop(address)
        self._released[row] = position
        if position > self._freed[row] + 1:
            self._note_freer(row, request)

    def _note_freer(self, row: int, request: Entry) -> None:
        self._freed_by[row] = self._origins.all[self._origins.number(request.get("frames"))]

    def _add_final_blocks(self, segments: Sequence[Entry]) -> None:
        for row, request in self._pending.values():
            self._note_freer(row, request)
        for segment in segments:
            offset = segment.get("address", 0)
            for block in segment["blocks"]:
                address = block.get("address", offset)
                offset += block["size"]
                if block["state"] == "inactive" or address in self._live or address in self._pending:
                    continue
                # Old files keep the stack and the requested size in `history`.
                made = block["history"][0] if block.get("history") else block
                size = block.get("requested_size") or made.get("real_size") or block["size"]
                freed = NEVER if block["state"] == "active_allocated" else 0
                self._add(address, size, self._origins.number(made.get("frames")), freed=freed)

    def _trace(self, events: Sequence[Entry]) -> Trace:
        times = np.fromiter(map(_nanoseconds, events), np.int64, len(events))
        # Threads can stamp events slightly out of order.
        times = np.maximum.accumulate(np.append(times[:1] if len(times) else [0], times))
        table = (self._address, self._size, self._origin, self._born, self._freed, self._released)
        address, size, origin, born, freed, released = (np.array(column, np.int64) for column in table)
        return Trace(
            address,
            size,
            origin,
            born,
            freed,
            released,
            times,
            self._origins.all,
            self._freed_by,
            self._failures,
        )


def _nanoseconds(event: Entry) -> int:
    """The end of the event's microsecond: the operator that caused it began no later."""
    microseconds = event.get("time_us")
    return int(microseconds) * 1000 + 999 if microseconds else 0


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
