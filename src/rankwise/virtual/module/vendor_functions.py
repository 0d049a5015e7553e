"""What both `torch.cuda` and `torch.xpu` have, and `torch.virtual` does not."""

from typing import Any

from rankwise.virtual import state
from rankwise.virtual.library import native
from rankwise.virtual.module import memory
from rankwise.virtual.state import DeviceLike

_fractions: dict[int, float] = {}


def replacements() -> dict[str, Any]:
    return {
        "can_device_access_peer": _are_peers,
        "device_memory_used": memory.memory_reserved,
        "get_per_process_memory_fraction": lambda device=None: _fractions.get(state.index_of(device), 1.0),
        "memory_snapshot": _memory_snapshot,
        "memory_stats_as_nested_dict": _nested_memory_stats,
        "set_per_process_memory_fraction": _set_memory_fraction,
    }


def _are_peers(device: DeviceLike, peer_device: DeviceLike) -> bool:
    return state.index_of(device) != state.index_of(peer_device)


def _memory_snapshot(mempool_id: object = None, include_traces: bool = True) -> Any:
    return memory.segments()


def _nested_memory_stats(device: DeviceLike = None) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in memory.memory_stats(device).items():
        *path, last = key.split(".")
        level = nested
        for name in path:
            level = level.setdefault(name, {})
        level[last] = value
    return nested


def _set_memory_fraction(fraction: float, device: DeviceLike = None) -> None:
    if not isinstance(fraction, float):
        raise TypeError(f"the fraction of memory must be a float, not {fraction!r}")
    if not 0 <= fraction <= 1:
        raise ValueError(f"the fraction of memory must be from 0 to 1, not {fraction}")
    state.start()
    index = state.index_of(device)
    _fractions[index] = fraction
    native().rankwise_withhold(index, state.capacity - int(state.capacity * fraction))
