"""The model of CUDA's caching allocator."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwise.dry.allocator.caching import UNLIMITED, CachingAllocator
from rankwise.dry.allocator.reserve import reserve_for
from rankwise.dry.allocator.settings import MIB, parse_settings, settings_in
from rankwise.support.errors import UsageError

EXPANDABLE = "expandable_segments:True"


def play(script, settings="", room=None):
    """`a=30` takes 30 MiB, `a=30@1` does so on stream 1, `-a` frees it, and `~a` leaves it to a stream."""
    events = []
    for word in script.split():
        name, _, request = word.lstrip("-~").partition("=")
        size, _, stream = request.partition("@")
        if word == "empty":
            events.append({"action": "empty_cache"})
        elif request:
            events.append({"action": "alloc", "addr": name, "size": int(float(size) * MIB), "stream": stream})
        else:
            events.append({"action": "free_requested", "addr": name})
            events += [{"action": "free_completed", "addr": name}] * word.startswith("-")
    return reserve_for(events, parse_settings(settings), room * MIB if room else UNLIMITED)


@pytest.mark.parametrize(
    ("script", "settings", "reserved"),
    [
        ("a=0.001 b=1", "", 2),
        ("a=1.5 b=9 c=9", "", 20),
        ("a=10.5", "", 12),
        ("a=100 -a b=40 c=60", "", 100),
        ("a=100 -a b=100@1", "", 200),
        ("a=100 ~a b=100", "", 200),
        ("a=50 b=50 -a -b c=100", "", 200),
        ("a=50 b=50 -a -b c=100", EXPANDABLE, 100),
        ("a=50 b=50 -a c=60", EXPANDABLE, 160),
        ("a=100 -a b=30 empty", "", 100),
        ("a=100 -a b=30 empty", EXPANDABLE, 40),
        ("a=100 -a b=30", "max_split_size_mb:64", 130),
        ("a=100 -a b=90", "max_split_size_mb:64", 100),
        ("a=100 -a b=70", "max_split_size_mb:64,max_non_split_rounding_mb:40", 100),
        ("a=65", "roundup_power2_divisions:4", 80),
        ("a=65 b=257", "roundup_power2_divisions:[128:2,>:8]", 96 + 288),
        ("a=2", " large_segment_size_mb : 64 , pinned_use_cuda_host_register:True", 64),
    ],
)
def test_what_is_reserved(script, settings, reserved):
    assert play(script, settings).levels[-1] == reserved * MIB


def test_near_the_limit_the_cache_is_given_back():
    reserve = play("a=50 b=50 -a ~b c=100", room=120)
    assert (reserve.peak, reserve.retries, reserve.failure) == (100 * MIB, 1, None)


def test_fragments_can_run_out_of_memory_where_expandable_segments_do_not():
    script = "a=100 -a b=20 c=90"
    reserve = play(script, room=150)
    assert (reserve.failure, reserve.reserved_at_failure, reserve.peak) == (4, 100 * MIB, 190 * MIB)
    assert play(script, EXPANDABLE, room=150).failure is None


@given(
    st.sampled_from(["", EXPANDABLE, "max_split_size_mb:40", "garbage_collection_threshold:0.5"]),
    st.lists(st.tuples(st.integers(1, 90 * MIB) | st.integers(1, MIB), st.integers(0, 1), st.integers(0, 9))),
)
def test_blocks_never_overlap_and_all_memory_comes_back(settings, requests):
    allocator, live = CachingAllocator(parse_settings(settings), 300 * MIB, 300 * MIB), {}
    for size, stream, slot in requests:
        if slot in live:
            allocator.hold(slot, live.pop(slot))
            allocator.release(slot)
        elif block := allocator.allocate(size, stream):
            assert block.size >= size
            live[slot] = block
        assert sum(block.size for block in live.values()) <= allocator.reserved <= 300 * MIB
        for one, other in itertools.permutations(live.values(), 2):
            assert one.pool is not other.pool or not one.address <= other.address < one.address + one.size
    for slot, block in live.items():
        allocator.hold(slot, block)
    allocator.empty_cache()
    assert allocator.reserved == 0


@pytest.mark.parametrize(
    "text",
    ["expandable_segments", "expandable_segments:true", "max_split_size_mb:1", "roundup_power2_divisions:3"],
)
def test_settings_that_torch_would_refuse_are_refused(text):
    with pytest.raises(UsageError, match=text.partition(":")[0]):
        settings_in({"PYTORCH_CUDA_ALLOC_CONF": text})
