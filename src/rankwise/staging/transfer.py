"""Copies tensors to the host, those of each device on a side stream."""

from collections import defaultdict
from typing import NamedTuple

import torch

Pair = tuple[torch.Tensor, torch.Tensor]
"""A target and its source."""


class Copies(NamedTuple):
    pairs: list[Pair]
    runs: list[tuple[torch.Tensor, list[torch.Tensor]]]
    """Small host tensors that go end to end into one target, in one call."""


class Transfer:
    def __init__(self) -> None:
        self._streams: dict[torch.device, torch.Stream] = {}

    def copy(self, copies: Copies) -> None:
        """Runs after all that is queued on each device's current stream, and has ended on return."""
        by_device: defaultdict[torch.device, list[Pair]] = defaultdict(list)
        for pair in copies.pairs:
            by_device[pair[1].device].append(pair)
        on_host = by_device.pop(torch.device("cpu"), [])
        if by_device:
            self._copy_from_devices(by_device)
        else:
            _wait_for_current_stream()
        # Last, because a host tensor may itself be the target of a copy that was still queued.
        for target, source in on_host:
            target.copy_(source)
        for target, sources in copies.runs:
            torch.cat(sources, out=target)

    def _copy_from_devices(self, by_device: dict[torch.device, list[Pair]]) -> None:
        try:
            for device, pairs in by_device.items():
                if device not in self._streams:
                    self._streams[device] = torch.Stream(device)
                stream = self._streams[device]
                stream.wait_stream(torch.accelerator.current_stream(device))
                with stream:
                    for target, source in pairs:
                        target.copy_(source, non_blocking=True)
        finally:
            # After an error too: the arena is about to be reused or freed.
            for device in by_device.keys() & self._streams.keys():
                self._streams[device].synchronize()


def _wait_for_current_stream() -> None:
    """An accelerator that is not in use has nothing queued, and must not be started."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator and getattr(torch.get_device_module(accelerator), "is_initialized", lambda: False)():
        torch.accelerator.current_stream().synchronize()
