"""What one device can do by itself."""

import torch

from rankwise.devices import pinning
from rankwise.devices.conformance.place import Place, by_name, expect, require


def accelerator(place: Place) -> None:
    place.need_accelerator()
    current = torch.ones(1, device=place.device.type).device
    require(current == place.device, f"a new tensor went to {current}, not to {place.device}")


def streams(place: Place) -> None:
    place.need_accelerator()
    main, side = torch.accelerator.current_stream(), torch.Stream(place.device)
    tensor = place.values()
    side.wait_stream(main)
    with side:
        require(torch.accelerator.current_stream() == side != main, "the new stream did not become current")
        tensor *= 2
    main.wait_stream(side)
    expect(tensor, 2 * place.values())


def events(place: Place) -> None:
    place.need_accelerator()
    side = torch.Stream(place.device)
    tensor = place.values()
    side.wait_event(torch.accelerator.current_stream().record_event())
    with side:
        tensor *= 2
    doubled = side.record_event()
    doubled.synchronize()
    require(doubled.query(), "an event was not done after synchronize()")
    expect(tensor, 2 * place.values())


def event_timing(place: Place) -> None:
    place.need_accelerator()
    start, end = (torch.Event(place.device, enable_timing=True) for _ in range(2))
    start.record()
    place.blank(256, 256).square().sum()
    end.record()
    end.synchronize()
    require(start.elapsed_time(end) > 0, f"work took {start.elapsed_time(end)} ms")


def autocast(place: Place) -> None:
    matrix = place.values(0).view(2, 2)
    with torch.autocast(place.device.type):
        product = matrix @ matrix
    require(product.dtype == torch.get_autocast_dtype(place.device.type), f"a product was {product.dtype}")
    expect(product, matrix @ matrix)


def rng_state(place: Place) -> None:
    module = torch if place.device.type == "cpu" else torch.get_device_module(place.device)
    state = module.get_rng_state()
    first, second = (torch.rand(8, device=place.device) for _ in range(2))
    require(not torch.equal(first, second), "two random draws were equal")
    module.set_rng_state(state)
    expect(torch.rand(8, device=place.device), first)


def memory_stats(place: Place) -> None:
    place.need_accelerator()
    size = 2**20
    before = torch.accelerator.memory_allocated()
    torch.accelerator.reset_peak_memory_stats()
    tensor = torch.empty(size, dtype=torch.uint8, device=place.device)
    held = torch.accelerator.memory_allocated()
    require(held - before >= size, f"1 MiB was counted as {held - before} bytes")
    require(torch.accelerator.memory_reserved() >= held, "less was reserved than allocated")
    del tensor
    require(torch.accelerator.memory_allocated() < held, "freed memory stayed allocated")
    require(torch.accelerator.max_memory_allocated() >= held, "the peak was forgotten")


def pin_memory(place: Place) -> None:
    place.need_accelerator()
    host = torch.zeros(4).pin_memory()
    require(host.is_pinned(), "is_pinned() was false after pin_memory()")
    _copy_to(host, place)


def pin_in_place(place: Place) -> None:
    place.need_accelerator()
    host = pinning.pin(torch.zeros(4).share_memory_())
    require(host.is_pinned() or not pinning.find_registrar().seen_by_torch, "is_pinned() was false")
    _copy_to(host, place)
    pinning.unpin(host)
    require(not host.is_pinned(), "is_pinned() was true after unpinning")


def _copy_to(host: torch.Tensor, place: Place) -> None:
    host.copy_(place.values(), non_blocking=True)
    torch.accelerator.synchronize()
    expect(host, place.values())


PROBES = by_name(
    accelerator, streams, events, event_timing, autocast, rng_state, memory_stats, pin_memory, pin_in_place
)
