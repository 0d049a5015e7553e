"""Streams and events in the shape of `torch.cuda`'s."""

from typing import Any

import torch

from rankwise.virtual import state
from rankwise.virtual.state import DeviceLike


class Stream(torch.Stream):
    priority: int

    def __new__(cls, device: DeviceLike = None, priority: int = 0, **identity: int) -> "Stream":
        state.start()
        make: Any = super().__new__
        made: Stream = (
            make(cls, **identity) if identity else make(cls, f"{state.kind}:{state.index_of(device)}")
        )
        made.priority = priority
        return made

    @property
    def cuda_stream(self) -> int:
        """CUDA's handle, by which libraries tell streams apart. The default stream's is 0."""
        return self.stream_id and self.device_index << 32 | self.stream_id

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -1


class _AnyEvent(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.Event)


class Event(torch.Event, metaclass=_AnyEvent):
    """Makes plain `torch.Event`s, since their methods refuse an instance of a subclass."""

    def __new__(
        cls,
        enable_timing: bool = False,
        blocking: bool = False,
        interprocess: bool = False,
        external: bool = False,
    ) -> Any:
        if interprocess:
            raise NotImplementedError(state.unsupported("an event shared between processes"))
        return torch.Event(state.kind, enable_timing=enable_timing, blocking=blocking)


class StreamContext:
    """Selects a stream and its device for a `with` block. None selects nothing."""

    def __init__(self, stream: torch.Stream | None) -> None:
        self.stream = stream
        self._outer: list[tuple[torch.Stream, torch.Stream]] = []

    def __enter__(self) -> None:
        if self.stream is not None:
            current = torch.accelerator.current_stream
            self._outer.append((current(self.stream.device_index), current()))
            set_stream(self.stream)

    def __exit__(self, *error: object) -> None:
        if self.stream is not None:
            for outer in self._outer.pop():
                set_stream(outer)


def stream(stream: torch.Stream | None) -> StreamContext:
    return StreamContext(stream)


def set_stream(stream: torch.Stream | None) -> None:
    if stream is not None:
        torch.accelerator.set_stream(stream)


def current_stream(device: DeviceLike = None) -> Stream:
    found = torch.accelerator.current_stream(state.index_of(device))
    return Stream(stream_id=found.stream_id, device_index=found.device_index, device_type=found.device_type)


def default_stream(device: DeviceLike = None) -> Stream:
    found = torch.accelerator.current_stream(state.index_of(device))
    return Stream(stream_id=0, device_index=found.device_index, device_type=found.device_type)
