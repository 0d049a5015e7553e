"""How many virtual devices this process has, and whether it has started to use them."""

import atexit
import itertools
import os
import re
import sys
from collections.abc import Callable

import torch

from rankwise.devices.profile import CUDA, VIRTUAL, visible_gpus
from rankwise.support.errors import UsageError
from rankwise.support.units import format_size
from rankwise.virtual.library import native

DeviceLike = torch.device | str | int | None

MAX_DEVICES = 127
_NAME_OF_GPU = re.compile(r"\s*(\d+|GPU-\S+|MIG-\S+)\s*")

profile = VIRTUAL
kind = profile.kind
count = 0
"""The devices that this process sees."""
configured_count = 0
real_gpus: str | None = None
"""`CUDA_VISIBLE_DEVICES` as Rankwise itself was given it. It is about real GPUs, and hides nothing."""
capacity = 0
fuses = True
"""Whether `torch.compile` writes C++ kernels."""
has_started = False
has_failed = False
"""The program has ended with an error, so its peers may never answer its queued calls."""


def configure(devices: int, memory: int) -> None:
    global configured_count, capacity, real_gpus
    if has_started and (devices, memory) != (configured_count, capacity):
        raise UsageError(
            f"{count} virtual devices of {format_size(capacity)} are in use already; "
            "their number and memory can be changed only before that"
        )
    if not configured_count:
        real_gpus = visible_gpus()
    configured_count, capacity = devices, memory
    recount()


def recount() -> int:
    """As with CUDA, the variable may change until the device starts."""
    global count
    if has_started:
        return count
    count, visible = configured_count, visible_gpus()
    if profile == CUDA and visible is not None and visible != real_gpus:
        names = itertools.takewhile(_NAME_OF_GPU.fullmatch, visible.split(","))
        count = min(len(list(names)), MAX_DEVICES)
    native().rankwise_configure(max(count, 1), capacity)
    return count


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
        if not recount():
            raise RuntimeError("No CUDA GPUs are available: CUDA_VISIBLE_DEVICES names none")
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
    # A rank's own number may be that of a hidden device. The native part refuses any use of it.
    if device >= max(recount(), configured_count):
        raise RuntimeError(f"invalid device ordinal {device}: the number of virtual devices is {count}")
    return device


def unsupported(what: str) -> str:
    return f"{what} is not supported on the virtual device; run this with --device cpu"
