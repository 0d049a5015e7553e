"""`torch.virtual`: what `torch.cuda` and `torch.xpu` have in common."""

import functools
from typing import Any, NamedTuple

import torch

from rankwise.virtual import state
from rankwise.virtual.module import memory
from rankwise.virtual.module.memory import (
    empty_cache,
    host_register,
    host_unregister,
    max_memory_allocated,
    max_memory_reserved,
    mem_get_info,
    memory_allocated,
    memory_reserved,
    memory_stats,
    reset_accumulated_memory_stats,
    reset_peak_memory_stats,
)
from rankwise.virtual.module.random import generator_of as _generator_of
from rankwise.virtual.module.random import (
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    manual_seed_all,
    seed,
    seed_all,
    set_rng_state,
    set_rng_state_all,
)
from rankwise.virtual.module.streams import (
    Event,
    Stream,
    StreamContext,
    current_stream,
    default_stream,
    set_stream,
    stream,
)
from rankwise.virtual.state import DeviceLike

__all__ = [
    "Event",
    "Stream",
    "StreamContext",
    "current_device",
    "current_stream",
    "default_stream",
    "device",
    "device_count",
    "device_of",
    "empty_cache",
    "get_amp_supported_dtype",
    "get_device_name",
    "get_device_properties",
    "get_rng_state",
    "get_rng_state_all",
    "host_register",
    "host_unregister",
    "init",
    "initial_seed",
    "is_available",
    "is_bf16_supported",
    "is_current_stream_capturing",
    "is_initialized",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "reset_accumulated_memory_stats",
    "reset_peak_memory_stats",
    "seed",
    "seed_all",
    "set_device",
    "set_rng_state",
    "set_rng_state_all",
    "set_stream",
    "stream",
    "synchronize",
]

# torch calls these two by name.
_lazy_init = init = state.start
_is_in_bad_fork = state.is_bad_fork


class DeviceProperties(NamedTuple):
    name: str
    total_memory: int


def __getattr__(name: str) -> Any:
    if name == "_initialized":
        return state.has_started
    if name == "default_generators":
        return tuple(map(_generator_of, range(state.count)))
    raise AttributeError(state.unsupported(f"torch.{state.kind}.{name}"))


def is_available() -> bool:
    return state.recount() > 0


def is_initialized() -> bool:
    return state.has_started and not state.is_bad_fork()


def device_count() -> int:
    return state.recount()


def current_device() -> int:
    state.start()
    return state.index_of(None)


def set_device(device: DeviceLike) -> None:
    if not isinstance(device, int) or device >= 0:
        torch.accelerator.set_device_index(state.index_of(device))


def synchronize(device: DeviceLike = None) -> None:
    torch.accelerator.synchronize(state.index_of(device))


class device:
    """Selects a device for a `with` block. A negative index selects nothing."""

    def __init__(self, device: DeviceLike) -> None:
        self.idx = -1 if isinstance(device, int) and device < 0 else state.index_of(device)
        self.prev_idx = -1

    def __enter__(self) -> None:
        if self.idx >= 0:
            self.prev_idx = current_device()
            set_device(self.idx)

    def __exit__(self, *error: object) -> None:
        set_device(self.prev_idx)


_DeviceGuard = device


def _exchange_device(index: int) -> int:
    previous = current_device() if index >= 0 else -1
    set_device(index)
    return previous


def _maybe_exchange_device(index: int) -> int:
    """Dynamo tells the two apart by their identity."""
    return _exchange_device(index)


class device_of(device):
    def __init__(self, obj: torch.Tensor | torch.UntypedStorage) -> None:
        super().__init__(obj.device if obj.device.type == state.kind else -1)


def get_device_name(device: DeviceLike = None) -> str:
    return get_device_properties(device).name


def get_device_properties(device: DeviceLike = None) -> DeviceProperties:
    state.index_of(device)
    return DeviceProperties("Rankwise virtual device", state.capacity)


# Dynamo must trace this for a subclass of autocast, and traces no function of this package.
get_amp_supported_dtype: Any = functools.partial(list, (torch.float16, torch.bfloat16))


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


def _sleep(cycles: int) -> None:
    """Tests keep a stream busy with it, to bring a race out. Here a race is found however short the work."""
    state.start()


def is_current_stream_capturing() -> bool:
    return False
