"""An accelerator's own allocator trace, through the private calls that CUDA, XPU and `virtual` share."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch

from rankwise.support.switches import is_held, shared


def _memory(device_type: str) -> Any:
    module = getattr(torch, device_type, None)
    return getattr(module, "memory", module)


def has_history(device_type: str) -> bool:
    return all(hasattr(_memory(device_type), name) for name in ("_record_memory_history", "_snapshot"))


def _is_recording(device_type: str) -> bool:
    ask = getattr(_memory(device_type), "_is_history_enabled", None)
    ask = ask or getattr(torch._C, f"_{device_type}_isHistoryEnabled", None)
    return bool(ask and is_started(device_type) and ask())


def is_started(device_type: str) -> bool:
    return bool(getattr(getattr(torch, device_type, None), "is_initialized", lambda: True)())


@contextlib.contextmanager
def recording(device_type: str) -> Iterator[bool]:
    """Yields whether the trace begins here. A recording that the user started is left as it is."""
    record = _memory(device_type)._record_memory_history
    name, process = f"{device_type} history", os.getpid()

    def switch(on: bool) -> None:
        if on:
            record("all", context="all", stacks="python", clear_history=True)
        elif os.getpid() == process:  # A fork must not touch the device.
            record(None)

    was_held = is_held(name)
    is_users = not was_held and _is_recording(device_type)
    with contextlib.nullcontext() if is_users else shared(name, switch):
        yield not (was_held or is_users)


def snapshot(device_type: str) -> dict[str, Any]:
    taken: dict[str, Any] = _memory(device_type)._snapshot()
    return taken


def watch_for_out_of_memory(device_type: str, observer: Callable[[int], None]) -> None:
    """`observer(index)` runs just before the error is raised, where the allocator offers that."""

    def notify(index: int, *_sizes: int) -> None:
        observer(index)

    if attach := getattr(_memory(device_type), "_attach_out_of_memory_observer", None):
        attach(notify)
    elif attach_natively := getattr(torch._C, f"_{device_type}_attach_out_of_memory_observer", None):

        def attach_once_started() -> None:
            with contextlib.suppress(RuntimeError):  # Not every allocator backend has observers.
                attach_natively(notify)

        getattr(torch, device_type)._lazy_call(attach_once_started)


def running_autograd_node() -> str:
    node = torch._C._current_autograd_node()
    return "" if node is None else str(node.name())


def bytes_ever_requested(device_type: str) -> list[int]:
    """For each device, by the allocator's counters, which do not depend on its trace."""
    module = getattr(torch, device_type)
    count = module.device_count()
    if not is_started(device_type):
        return [0] * count
    stats = (module.memory_stats(index) for index in range(count))
    return [
        of.get("requested_bytes.all.allocated", of.get("allocated_bytes.all.allocated", 0)) for of in stats
    ]


def capacity(device: torch.device) -> int | None:
    try:
        return int(getattr(torch, device.type).get_device_properties(device.index).total_memory)
    except (AttributeError, RuntimeError):
        return None
