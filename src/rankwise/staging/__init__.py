"""A checkpoint stager for `dcp.async_save`, and pinning for any host tensor, on any accelerator."""

from rankwise.devices.pinning import PinError, is_pinned, pin, unpin
from rankwise.staging.errors import StagingError
from rankwise.staging.stager import Stager

__all__ = ["PinError", "Stager", "StagingError", "is_pinned", "pin", "unpin"]
