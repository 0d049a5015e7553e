"""Tells one listener how a device's streams wait for each other, and when the host waits for them.

The source is torch's GPU trace, on which its own CUDA sanitizer is built. CUDA, ROCm and the virtual device
report there every event, and every wait of the host before it begins. XPU reports events too, but most waits
late or never. So for other devices `item()` and the `synchronize` functions are wrapped as well.
"""

import contextlib
import functools
import importlib
import os
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from types import FrameType, ModuleType
from typing import Any, Protocol

import torch

from rankwise._torch.patching import never_compiled, replace, required

_BELOW = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
_current_stream: Callable[[int], torch.Stream] = required(torch._C, "_accelerator_getStream")
_KINDS_WITH_A_TRACE = ("cuda", "xpu")


class TraceListener(Protocol):
    """`frame` is the one whose current instruction waits, or None on a thread that runs no Python."""

    def event_recorded(self, event: int, stream: Hashable) -> None: ...

    def stream_waits(self, event: int, stream: Hashable) -> None: ...

    def host_waits_for_stream(self, stream: Hashable, frame: FrameType | None) -> None: ...

    def host_waits_for_event(self, event: int, frame: FrameType | None) -> None: ...

    def host_waits_for_device(self, frame: FrameType | None) -> None: ...

    def host_waiting(self, stream: Hashable | None) -> contextlib.AbstractContextManager[None]:
        """The host waits for a stream, or with None for the whole device, until the block ends."""


_listener: TraceListener | None = None
_traced_kinds: set[str] = set()
_handles: dict[tuple[int, int], Hashable] = {}
_latest_record = threading.local()
_libraries: list[torch.library.Library] = []
_exchange_unobserved: Callable[[bool], Any] | None = None


def listen(listener: TraceListener | None) -> None:
    global _listener
    _listener = listener


@functools.cache
def install(kind: str, *, traces_host_waits: bool) -> None:
    """torch cannot switch its trace off again, so this waits for the first call that a device queues."""
    if (trace := _trace_module(kind)) is not None:
        _subscribe(trace)
        _traced_kinds.add(kind)
    if not traces_host_waits:
        _hook_item()
        _hook_synchronize(torch.get_device_module(kind))
    os.register_at_fork(after_in_child=lambda: listen(None))


def has_trace(kind: str) -> bool:
    return kind in _traced_kinds


def handle_of(stream: torch.Stream) -> Hashable:
    """What the trace calls this stream. Vendors differ, so an event is recorded there to find out."""
    key = stream.device_index, stream.stream_id
    if key not in _handles:
        _latest_record.stream = key
        if has_trace(stream.device.type):
            stream.record_event()
        _handles[key] = _latest_record.stream
    return _handles[key]


def current_handle(device: torch.device) -> Hashable:
    """That of the device's current stream. torch's public function takes longer to check its argument."""
    return handle_of(_current_stream(device.index))


def offer_trace(module: ModuleType) -> None:
    """For an out-of-tree device that reports to the trace. torch looks for the callbacks in its module."""
    vars(module)["_gpu_trace"] = _trace_module("cuda")


def offer_unobserved(exchange: Callable[[bool], Any]) -> None:
    """For a device that checks the program's waits. `exchange` sets a switch and returns the old setting."""
    global _exchange_unobserved
    _exchange_unobserved = exchange


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """For an instrument's own work on the device, whose waits must not pass for the program's."""
    if _exchange_unobserved is None:
        yield
        return
    before = _exchange_unobserved(True)
    try:
        yield
    finally:
        _exchange_unobserved(before)


def _trace_module(kind: str) -> ModuleType | None:
    if kind in _KINDS_WITH_A_TRACE:
        return importlib.import_module(f"torch.{kind}._gpu_trace")
    offered: ModuleType | None = vars(torch.get_device_module(kind)).get("_gpu_trace")
    return offered


def _subscribe(trace: ModuleType) -> None:
    def event_record(event: int, stream: int) -> None:
        _latest_record.stream = stream
        if _listener is not None:
            _listener.event_recorded(event, stream)

    def event_wait(event: int, stream: int) -> None:
        if _listener is not None:
            _listener.stream_waits(event, stream)

    # Between each of these and the frame that waits lies the one that fires the callbacks.
    def stream_synchronization(stream: int) -> None:
        if _listener is not None:
            _listener.host_waits_for_stream(stream, sys._getframe(1).f_back)

    def event_synchronization(event: int) -> None:
        if _listener is not None:
            _listener.host_waits_for_event(event, sys._getframe(1).f_back)

    def device_synchronization() -> None:
        if _listener is not None:
            _listener.host_waits_for_device(sys._getframe(1).f_back)

    for callback in (
        event_record,
        event_wait,
        stream_synchronization,
        event_synchronization,
        device_synchronization,
    ):
        required(trace, f"register_callback_for_{callback.__name__}")(never_compiled(callback))
    never_compiled(type(required(trace, "EventRecordCallbacks")).fire_callbacks)
    required(torch._C, "_activate_gpu_trace")()


def _hook_item() -> None:
    """`item()`, `float()`, `bool()` and printing all end in this operator."""
    overload = required(torch.ops.aten, "_local_scalar_dense").default

    def kernel(keys: Any, tensor: torch.Tensor) -> Any:
        if _listener is None or tensor.is_cpu or tensor.is_meta:
            return overload._handle.redispatch_boxed(keys & _BELOW, tensor)
        stream = current_handle(tensor.device)
        return _wait_in(functools.partial(overload._handle.redispatch_boxed, keys & _BELOW, tensor), stream)

    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    library.impl(overload, never_compiled(kernel), "BackendSelect", with_keyset=True)


def _hook_synchronize(module: ModuleType) -> None:
    def waits_for_device(original: Any) -> Any:
        @functools.wraps(original)
        def synchronize(*args: Any, **kwargs: Any) -> None:
            _wait_in(functools.partial(original, *args, **kwargs), None)

        return never_compiled(synchronize)

    def waits_for_stream(original: Any) -> Any:
        def synchronize(stream: torch.Stream) -> None:
            _wait_in(functools.partial(original, stream), handle_of(stream))

        return never_compiled(synchronize)

    replace(torch._C, "_accelerator_synchronizeDevice", waits_for_device)
    replace(module, "synchronize", waits_for_device)
    # The methods of torch.Stream itself cannot be replaced.
    if module.Stream is not torch.Stream:
        replace(module.Stream, "synchronize", waits_for_stream)


def _wait_in(wait: Callable[[], Any], stream: Hashable | None) -> Any:
    if _listener is None:
        return wait()
    with _listener.host_waiting(stream):
        return wait()
