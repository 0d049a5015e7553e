"""How many virtual devices this process has, and whether it has started to use them."""

import atexit
import os
import sys
from collections.abc import Callable

import torch

from rankwise.devices.profile import VIRTUAL
from rankwise.support.errors import UsageError
from rankwise.support.units import format_size
from rankwise.virtual.library import native

DeviceLike = torch.device | str | int | None

profile = VIRTUAL
kind = profile.kind
count = 0
capacity = 0
fuses = True
"""Whether `torch.compile` writes C++ kernels."""
has_started = False
has_failed = False
"""The program has ended with an error, so its peers may never answer its queued calls."""


def configure(devices: int, memory: int) -> None:
    global count, capacity
    if has_started and (devices, memory) != (count, capacity):
        raise UsageError(
            f"{count} virtual devices of {format_size(capacity)} are in use already; "
            "their number and memory can be changed only before that"
        )
    count, capacity = devices, memory
    native().rankwise_configure(count, capacity)


def is_bad_fork() -> bool:
    return bool(native().rankwise_is_bad_fork())


def start() -> None:
    global has_started
    if is_bad_fork():
        raise RuntimeError(
            "Cannot re-initialize the virtual device in forked subprocess. As with CUDA, "
            "use the 'spawn' start method, or keep the device out of DataLoader workers"
        )
    if not has_started:
        has_started = True
        native().rankwise_start()
        native().rankwise_start_hooks()
        atexit.register(_finish_queued_calls)


def _finish_queued_calls() -> None:
    """A slower peer still needs them. They run in this process, and would end with it."""
    if has_failed or hasattr(sys, "last_value") or is_bad_fork():
        return
    if (message := native().rankwise_finish_backlog()) is not None:
        fail_at_exit(RuntimeError(f"queued work on the device failed: {message.decode(errors='replace')}"))


def _exit_with(error: Exception) -> None:
    """An exit handler has no other way to change the status."""
    try:
        print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
        sys.stdout.flush()
    finally:
        os._exit(1)


fail_at_exit: Callable[[Exception], None] = _exit_with
"""Takes an error of queued work that the program never waited for."""


def index_of(device: DeviceLike) -> int:
    """The current device's if `device` names none. Does not start the device."""
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if device.type != kind:
            raise ValueError(f"Expected a {kind} device, but got: {device}")
        device = device.index
    if device is None or device < 0:
        return int(native().rankwise_current_device())
    if device >= count:
        raise RuntimeError(f"invalid device ordinal {device}: the number of virtual devices is {count}")
    return device


def unsupported(what: str) -> str:
    return f"{what} is not supported on the virtual device; run this with --device cpu"
