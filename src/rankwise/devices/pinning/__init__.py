"""Pins host memory that already exists, on whichever accelerator torch reports."""

from rankwise.devices.pinning.ranges import is_pinned, pin, pin_range, unpin, unpin_range
from rankwise.devices.pinning.vendors import PinError, Registrar, find_registrar

__all__ = ["PinError", "Registrar", "find_registrar", "is_pinned", "pin", "pin_range", "unpin", "unpin_range"]
