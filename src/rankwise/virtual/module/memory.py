"""`torch.virtual.memory`: statistics, pinning and the allocator's history, in the shape of CUDA's."""

import ctypes
import os
import pickle
import struct
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from rankwise.support.files import write_atomically
from rankwise.virtual import state
from rankwise.virtual.library import OutOfMemoryObserver, native
from rankwise.virtual.state import DeviceLike

# As `Action` and `Entry` in native/core/history.*.
_ACTIONS = (
    "alloc",
    "free_requested",
    "free_completed",
    "oom",
    "active_allocated",
    "active_pending_free",
    "empty_cache",
)
_ENTRY = struct.Struct("6qP")
_BLOCK_GRAIN = 512
_LARGEST_SMALL_BLOCK = 2**20
_STACKS_BY_CONTEXT = {None: 0b0000, "state": 0b1001, "alloc": 0b1001, "all": 0b1011}

Frames = list[dict[str, Any]]

_is_recording = False
_observers: list[Callable[[int, int, int, int], None]] = []


def memory_stats(device: DeviceLike = None) -> dict[str, Any]:
    return torch.accelerator.memory_stats(state.index_of(device))


def memory_allocated(device: DeviceLike = None) -> int:
    return torch.accelerator.memory_allocated(state.index_of(device))


def max_memory_allocated(device: DeviceLike = None) -> int:
    return torch.accelerator.max_memory_allocated(state.index_of(device))


def memory_reserved(device: DeviceLike = None) -> int:
    return torch.accelerator.memory_reserved(state.index_of(device))


def max_memory_reserved(device: DeviceLike = None) -> int:
    return torch.accelerator.max_memory_reserved(state.index_of(device))


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    torch.accelerator.reset_peak_memory_stats(state.index_of(device))


def reset_accumulated_memory_stats(device: DeviceLike = None) -> None:
    torch.accelerator.reset_accumulated_memory_stats(state.index_of(device))


def mem_get_info(device: DeviceLike = None) -> tuple[int, int]:
    return torch.accelerator.get_memory_info(state.index_of(device))


def empty_cache() -> None:
    torch.accelerator.empty_cache()


def host_register(address: int, size: int) -> None:
    """Pin host memory that exists already. As on CUDA, ranges must not overlap."""
    if address <= 0 or size <= 0 or address + size > 2**63:
        raise ValueError(f"cannot pin {size} bytes at address {address:#x}")
    state.start()
    if not native().rankwise_host_register(address, size):
        raise RuntimeError(f"part or all of the {size} bytes at {address:#x} is pinned already")


def host_unregister(address: int) -> None:
    if not native().rankwise_host_unregister(address):
        raise RuntimeError(f"no registered range starts at {address:#x}")


def _record_memory_history(
    enabled: str | bool | None = "all",
    context: str | None = "all",
    stacks: str = "python",
    max_entries: int = sys.maxsize,
    device: DeviceLike = None,
    clear_history: bool = False,
    **annotations: object,
) -> None:
    """For all devices, with Python stacks only and no annotations."""
    global _is_recording
    if context not in _STACKS_BY_CONTEXT or enabled not in ("all", "state", True, False, None):
        raise ValueError(f"cannot record memory history with enabled={enabled!r} and context={context!r}")
    _is_recording = bool(enabled)
    entries = max(1, max_entries) if enabled in ("all", True) else 0
    with_stacks = _STACKS_BY_CONTEXT[context if enabled else None]
    native().rankwise_record_history(entries, with_stacks, clear_history or not enabled)


def _is_history_enabled() -> bool:
    return _is_recording


def _snapshot(device: DeviceLike = None) -> dict[str, Any]:
    count = ctypes.c_size_t()
    entries = native().rankwise_snapshot(ctypes.byref(count))
    segments = []
    traces: list[list[dict[str, Any]]] = [[] for _ in range(state.count)]
    stacks: dict[int, Frames] = {0: []}
    for row in _ENTRY.iter_unpack(ctypes.string_at(entries, count.value * _ENTRY.size)):
        action, index, stream, address, size, time_us, stack = row
        name, frames = _ACTIONS[action], _frames_of(stack, stacks)
        if name.startswith("active"):
            segments.append(_segment(index, stream, address, size, name, frames))
        else:
            where = "device_free" if name == "oom" else "addr"
            traces[index].append(
                {
                    "action": name,
                    where: address,
                    "size": size,
                    "stream": stream,
                    "time_us": time_us,
                    "frames": frames,
                }
            )
    return {"segments": segments[::-1], "device_traces": traces}


def segments() -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = _snapshot()["segments"]
    return found


def _dump_snapshot(filename: str | os.PathLike[str] = "dump_snapshot.pickle") -> None:
    write_atomically(Path(filename), pickle.dumps(_snapshot()))


def _attach_out_of_memory_observer(observer: Callable[[int, int, int, int], None]) -> None:
    """`observer(device, size, capacity, free)` is called just before the error is raised."""
    _observers.append(observer)
    native().rankwise_set_out_of_memory_observer(_NATIVE_OBSERVER)


def _on_out_of_memory(device: int, size: int, capacity: int, free: int) -> None:
    for observer in _observers:
        observer(device, size, capacity, free)


_NATIVE_OBSERVER = OutOfMemoryObserver(_on_out_of_memory)


def _frames_of(stack: int, known: dict[int, Frames]) -> Frames:
    if stack not in known:
        file, function, line = ctypes.c_char_p(), ctypes.c_char_p(), ctypes.c_int()
        caller = native().rankwise_read_frame(stack, *map(ctypes.byref, (file, function, line)))
        filename, name = os.fsdecode(file.value or b""), os.fsdecode(function.value or b"")
        known[stack] = [
            {"filename": filename, "line": line.value, "name": name},
            *_frames_of(caller or 0, known),
        ]
    return known[stack]


def _segment(
    device: int, stream: int, address: int, requested: int, status: str, frames: Frames
) -> dict[str, Any]:
    size = -(-requested // _BLOCK_GRAIN) * _BLOCK_GRAIN
    block = {"address": address, "size": size, "requested_size": requested, "state": status, "frames": frames}
    return {
        "device": device,
        "address": address,
        "stream": stream,
        "segment_type": "large" if size > _LARGEST_SMALL_BLOCK else "small",
        "segment_pool_id": (0, 0),
        "total_size": size,
        "allocated_size": size if status == "active_allocated" else 0,
        "active_size": size,
        "requested_size": requested,
        "blocks": [block],
        "frames": [],
    }
