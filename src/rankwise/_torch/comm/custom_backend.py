"""Gives the backend of an out-of-tree device what torch does only for its own."""

from typing import Any

import torch
import torch.distributed as dist

from rankwise._torch.comm.registry import backend_name, barrier_options
from rankwise._torch.patching import wrap_method


def introduce(device_type: str, backend: str) -> None:
    device = torch.device(device_type)

    def names(original: Any) -> Any:
        """torch calls every backend that it does not know `custom`."""

        def method(self: Any) -> Any:
            name = original(self)
            return backend if name == "custom" and backend_name(self, device) == backend else name

        return method

    def meets(original: Any) -> Any:
        """On CUDA, gloo serves the device too, so that `barrier(device_ids=...)` works in a gloo group."""

        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            options = barrier_options(args, kwargs)
            asks_for_device = options is not None and getattr(options.device, "type", None) == device_type
            if asks_for_device and backend_name(self, device) is None:
                options.device = torch.device("cpu")
            return original(self, *args, **kwargs)

        return method

    wrap_method(dist.ProcessGroup, "name", names)
    wrap_method(dist.ProcessGroup, "_get_backend_name", names)
    wrap_method(dist.ProcessGroup, "barrier", meets)
