"""Plays a device's trace, in the schema of torch's snapshots, to the model of the allocator."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rankwise.dry.allocator.caching import UNLIMITED, CachingAllocator
from rankwise.dry.allocator.pool import Block
from rankwise.dry.allocator.settings import AllocatorSettings

Events = Sequence[Mapping[str, Any]]


class Reserve(NamedTuple):
    levels: list[int]
    """The reserved bytes before the first event, and after each."""
    retries: int
    failure: int | None
    """How many events came before the first request that did not fit. The limit is raised for each."""
    reserved_at_failure: int

    @property
    def peak(self) -> int:
        return max(self.levels)


def reserve_for(events: Events, settings: AllocatorSettings, room: int, allowed: int = UNLIMITED) -> Reserve:
    allocator = CachingAllocator(settings, room, allowed)
    blocks: dict[int, Block] = {}
    levels, failure, reserved_at_failure = [0], None, 0
    for position, event in enumerate(events):
        action = event["action"]
        if action == "alloc":
            block = allocator.allocate(event["size"], event["stream"])
            if block is None:
                if failure is None:
                    failure, reserved_at_failure = position, allocator.reserved
                block = allocator.allocate_past_limit(event["size"], event["stream"])
            blocks[event["addr"]] = block
        elif action == "free_requested" and event["addr"] in blocks:
            allocator.hold(event["addr"], blocks.pop(event["addr"]))
        elif action == "free_completed":
            allocator.release(event["addr"])
        elif action == "empty_cache":
            allocator.empty_cache()
        levels.append(allocator.reserved)
    return Reserve(levels, allocator.retries, failure, reserved_at_failure)
