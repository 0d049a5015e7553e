"""Two numbers that stand for a value when it is compared between ranks."""

import contextlib
import math
import threading
import zlib
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace

from rankwise._torch.comm.device_trace import unobserved
from rankwise._torch.comm.replica_hooks import is_plain
from rankwise.records import comm
from rankwise.sanitize.capture.outlet import Outlet

VALUE_SAMPLE = 4096
MOST_DIGESTS = 4096
_UNREADABLE = (NotImplementedError, RuntimeError, TypeError)

Named = Iterable[tuple[str, object]]


class Digests:
    """Publishes samples in the order in which they were taken, each once it has reached the host."""

    def __init__(self, outlet: Outlet) -> None:
        self._outlet = outlet
        self._under_way: deque[tuple[comm.Replicas, _Sample | None]] = deque()
        self._publishing = threading.Lock()

    def sample(self, event: comm.Replicas, values: Named, size: int) -> None:
        """`event` is published with the digests of `values`."""
        self._under_way.append((event, _Sample(values, size)))
        self.publish_ready()

    def announce(self, event: comm.Replicas) -> None:
        self._under_way.append((event, None))
        self.publish_ready()

    def publish_ready(self, *, wait: bool = False) -> None:
        # A model's finalizer may come here from within this very loop, which then serves it too.
        if not self._publishing.acquire(blocking=False):
            return
        try:
            while self._under_way and self._publish(*self._under_way[0], wait=wait):
                self._under_way.popleft()
        finally:
            self._publishing.release()

    def _publish(self, event: comm.Replicas, sample: "_Sample | None", *, wait: bool) -> bool:
        if sample is None:
            self._outlet.publish(event)
            return True
        digests = sample.digests(wait=wait)
        # Parameters that are gone must not look like parameters that agree.
        if digests or (digests is not None and event.kind != "parameters"):
            self._outlet.publish(replace(event, digests=digests))
        return digests is not None


class _Sample:
    """About `size` elements of each tensor, less what cannot be read.

    A device's are copied without blocking. A wait here would order the program's own work and hide its races,
    and would hang a program whose peers answer its queued calls only later.
    """

    def __init__(self, values: Named, size: int) -> None:
        self._digests: dict[str, tuple[float, float]] = {}
        self._copies: dict[str, torch.Tensor] = {}
        devices = set()
        with unobserved():
            for name, value in values:
                if isinstance(value, torch.Tensor) and is_plain(value):
                    self._take(name, value, size)
                    devices.add(value.device)
                elif isinstance(value, int | float | str | bytes):
                    self._digests[name] = divmod(float(zlib.crc32(repr(value).encode())), 65536.0)
                if len(self._digests) + len(self._copies) == MOST_DIGESTS:
                    break
            self._ends = [_record_event(device) for device in devices if device.type not in ("cpu", "meta")]

    def digests(self, *, wait: bool) -> dict[str, tuple[float, float]] | None:
        """None while the copies are under way. Empty if the device has failed, as the program will hear."""
        with unobserved():
            try:
                for end in self._ends if wait else ():
                    end.synchronize()
                if not all(end.query() for end in self._ends):
                    return None
            except RuntimeError:
                return {}
            for name, copy in self._copies.items():
                self._add(name, copy)
        return self._digests

    def _take(self, name: str, tensor: torch.Tensor, size: int) -> None:
        """Evenly spread elements, which do not depend on the tensor's layout."""
        if tensor.numel() == 0 or tensor.untyped_storage().nbytes() == 0 or tensor.is_complex():
            return
        share = math.ceil(size ** (1 / max(1, sum(length > 1 for length in tensor.shape))))
        steps = tuple(slice(None, None, math.ceil(length / share)) for length in tensor.shape)
        spread = tensor.detach()[steps]
        if tensor.is_cpu:
            self._add(name, spread)
            return
        with contextlib.suppress(*_UNREADABLE):
            self._copies[name] = spread.to("cpu", non_blocking=True)

    def _add(self, name: str, elements: torch.Tensor) -> None:
        with contextlib.suppress(*_UNREADABLE):
            self._digests[name] = _weighted_sums(elements.double().numpy().ravel())


def _record_event(device: torch.device) -> torch.Event:
    return torch.accelerator.current_stream(device).record_event()


def _weighted_sums(values: "np.ndarray[Any, Any]") -> tuple[float, float]:
    weights = np.arange(1.0, 2.0, 1 / len(values))[: len(values)]
    with np.errstate(all="ignore"):
        return float(np.abs(values) @ weights), float(np.maximum(values, 0) @ weights)
