"""Every checker there is. The watching process imports this too, so none loads torch until called."""

from collections.abc import Callable
from typing import NamedTuple

from rankwise.devices.device import Device
from rankwise.instruments import communication, device, features, memory, usage
from rankwise.instruments.scope import Scope
from rankwise.records.instrument import Instrument, Watcher

_COMMUNICATION = 0


class Checker(NamedTuple):
    name: str
    number: int
    """The first byte of each of its events. Event logs store it, so a number is never given out again."""
    instrument: Callable[[Scope], Instrument | None]
    watcher: Callable[[Scope], Watcher | None] = lambda _scope: None
    preload: Callable[[Device], None] = lambda _device: None
    """Work that a process needs only once, which a template does for all its ranks."""


_FEATURES = Checker("feature", 4, features.instrument, preload=features.preload)
CHECKERS = [
    # First, because the first instrument that explains an error keeps the others from hearing of it.
    Checker("usage", 3, usage.instrument, usage.watcher),
    Checker(
        "communication",
        _COMMUNICATION,
        communication.instrument,
        communication.watcher,
        communication.preload,
    ),
    Checker("device", 1, device.instrument, device.watcher, device.preload),
    Checker("memory", 2, memory.instrument, preload=memory.preload),
    _FEATURES,
]
IN_PLAIN_TESTS = [Checker("device", 1, device.explainer), _FEATURES]
"""For a test that runs in pytest's own process."""


def is_communication(frame: bytes) -> bool:
    """Whether the frame holds one of the sanitizer's events, after its first byte."""
    return frame[0] == _COMMUNICATION and len(frame) > 1
