"""What the checkers are asked to look at."""

from dataclasses import dataclass

from rankwise.devices.device import Device


@dataclass(frozen=True)
class Scope:
    device: Device
    size: int
    """The number of ranks."""
    ignored: frozenset[str] = frozenset()
    must_see_leaks: bool = False
    """The ranks will be used again, so work that is left in flight matters even if every code is off."""
