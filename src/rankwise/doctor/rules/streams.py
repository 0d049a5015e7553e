"""What orders work on different streams, and what keeps memory for it."""

import torch

from rankwise.devices.conformance.place import Place, Untested, expect, require
from rankwise.doctor.rules.rule import Topic, keep_busy, need_accelerator

TOPIC = Topic("Streams")
rule = TOPIC.rule
_SEMANTICS = '"CUDA streams" in torch\'s notes on CUDA semantics'
_ALLOCATOR = "`free` and `recordStream` in `CUDACachingAllocator.cpp`"
_MEMCPY = '"API synchronization behavior" in `cuda_runtime_api.h`'
_LARGE = 2**22
"""So many elements that the allocator has no other free block to hand out."""


def _side_stream(place: Place) -> torch.Stream:
    side = torch.Stream(place.device)
    side.wait_stream(torch.accelerator.current_stream())
    return side


def _read_from_side_stream(place: Place, *, waits: bool) -> None:
    values = place.blank(4)
    side = _side_stream(place)
    with side:
        keep_busy(place)
        values.fill_(1)
    if waits:
        torch.accelerator.current_stream().wait_stream(side)
    seen = values.clone()
    torch.accelerator.synchronize()
    expect(seen, torch.ones(4))


@rule(
    "Nothing orders two streams by itself, not even the default stream.",
    f"{_SEMANTICS}, and `kDefaultFlags` in `CUDAStream.cpp`",
    "wrong",
)
def unordered_streams(place: Place) -> None:
    _read_from_side_stream(place, waits=False)


@rule("`wait_stream` orders them.", _SEMANTICS)
def wait_stream(place: Place) -> None:
    _read_from_side_stream(place, waits=True)


@rule(
    "New streams come in turn from a pool of 32 for each device and priority.",
    "`kStreamsPerPool` in `CUDAStream.cpp`",
)
def stream_pool(place: Place) -> None:
    different = len({torch.Stream(place.device).stream_id for _ in range(64)})
    require(different == 32, f"there were {different}")


def _free_under_side_stream(place: Place, *, records: bool) -> None:
    torch.accelerator.empty_cache()
    source = torch.ones(_LARGE, device=place.device)
    side = _side_stream(place)
    with side:
        seen = place.blank(4)
        keep_busy(place)
        seen.copy_(source[:4])
    if records:
        source.record_stream(side)
    del source
    torch.zeros(_LARGE, device=place.device)
    torch.accelerator.synchronize()
    expect(seen, torch.ones(4))


@rule("Freed memory can be handed out again at once, whatever other streams do with it.", _ALLOCATOR, "wrong")
def freed_under_stream(place: Place) -> None:
    _free_under_side_stream(place, records=False)


@rule("`record_stream` holds it back until that stream is done.", _ALLOCATOR)
def record_stream(place: Place) -> None:
    _free_under_side_stream(place, records=True)


def _refill_source(place: Place, source: torch.Tensor) -> None:
    target = place.blank(4)
    keep_busy(place)
    target.copy_(source, non_blocking=True)
    source.zero_()
    expect(target, torch.ones(4))


@rule("A non-blocking copy reads a pinned source only when its turn comes.", _MEMCPY, "wrong")
def pinned_source(place: Place) -> None:
    _refill_source(place, torch.ones(4).pin_memory())


@rule(
    "It reads a pageable source before it returns.",
    f"{_MEMCPY}, which describes the staging but promises this only of a blocking copy",
)
def pageable_source(place: Place) -> None:
    _refill_source(place, torch.ones(4))


@rule(
    "A copy between two devices orders the current streams of both.",
    "`copy_device_to_device` in `Copy.cu`",
    ranks=2,
)
def copy_between_devices(place: Place) -> None:
    need_accelerator(place)
    if torch.accelerator.device_count() < 2:
        raise Untested("it needs 2 devices")
    if place.rank == 0:
        values = place.blank(4)
        keep_busy(place)
        copy = values.fill_(1).to(torch.device(place.device.type, 1), non_blocking=True)
        expect(copy, torch.ones(4))
