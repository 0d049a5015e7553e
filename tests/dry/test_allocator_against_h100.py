"""The model of the allocator against what torch recorded on a real H100. docs/measurements.md says how."""

import json
import lzma
from pathlib import Path

import pytest

from rankwise.dry.allocator.caching import UNLIMITED, CachingAllocator
from rankwise.dry.allocator.settings import parse_settings

TRACES = json.loads(lzma.decompress(Path(__file__).with_name("h100_traces.json.xz").read_bytes()))["traces"]


@pytest.mark.parametrize("name", TRACES)
def test_each_request_ends_as_it_did_on_the_gpu(name):
    trace = TRACES[name]
    settings = parse_settings(trace["settings"])
    # The driver, not the allocator, decides where a segment lies.
    segments = (address for action, address, *_ in trace["events"] if action == "segment_alloc")
    model = CachingAllocator(settings, trace["free"], trace["limit"] or UNLIMITED, lambda _: next(segments))
    blocks, offsets, reserved, peak = {}, {}, 0, 0
    for position, (action, address, size, stream) in enumerate(trace["events"]):
        match action:
            case "segment_alloc" | "segment_map":
                reserved += size
            case "segment_free" | "segment_unmap":
                reserved -= size
            case "alloc":
                block = blocks[address] = model.allocate(size, stream)
                assert block is not None, position
                offset = 0
                if settings.is_expandable:
                    offset = offsets.setdefault(start_of(block), address - block.address)
                assert (block.address + offset, model.reserved) == (address, reserved), position
                peak = max(peak, model.reserved)
            case "oom":
                assert model.allocate(size, stream) is None, position
            case "free_requested":
                model.hold(address, blocks.pop(address))
            case "free_completed":
                model.release(address)
            case _:
                assert action == "empty_cache"
                model.empty_cache()
    assert peak == trace["reserved"]


def start_of(block):
    while block.before is not None:
        block = block.before
    return block
