"""Gives a backend the private ways to change a time-out that torch keeps for NCCL."""

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from rankwise._torch.device.backend_disguise import add_members
from rankwise._torch.patching import replace

Extend = Callable[[Any, int], None]
"""Is given a boxed group that carries the backend as its CPU's, and a number of milliseconds."""


def add_methods(backend_name: str, extend: Extend) -> None:
    def add_ephemeral_timeout(backend: Any, timeout: timedelta) -> None:
        carrier = dist.ProcessGroup(dist.HashStore(), backend.rank(), backend.size())
        carrier._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.CUSTOM, backend)
        extend(carrier.boxed(), timeout // timedelta(milliseconds=1))

    methods = {
        "_add_ephemeral_timeout": add_ephemeral_timeout,
        "_set_default_timeout": lambda backend, timeout: backend.set_timeout(timeout),
    }
    add_members(backend_name, methods)


def reach_out_of_tree(device_type: str, backend_name: str) -> None:
    """Before torch 2.14, the functions that change a group's time-out look only at the CPU and CUDA."""
    if hasattr(dist.ProcessGroup, "_add_ephemeral_timeout"):
        return
    device = torch.device(device_type)

    def is_served(group: Any) -> bool:
        if not isinstance(group, dist.ProcessGroup) or device not in group._device_types:
            return False
        backend: Any = group._get_backend(device)
        # torch's wrapper for debugging has the name of what it wraps, and no time-out.
        return backend.name() == backend_name and not hasattr(backend, "wrapped_pg")

    def sets(original: Any) -> Any:
        @functools.wraps(original)
        def set_timeout(timeout: timedelta, group: Any = None) -> None:
            group = dist.group.WORLD if group is None else group
            if is_served(group):
                group.set_timeout(timeout)
            else:
                original(timeout, group)

        return set_timeout

    def extends(original: Any) -> Any:
        @functools.wraps(original)
        def extend_all(timeout: timedelta) -> None:
            original(timeout)
            for group in filter(is_served, c10d._world.pg_map):
                backend: Any = group._get_backend(device)
                backend._add_ephemeral_timeout(timeout)

        return extend_all

    replace(c10d, "_set_pg_timeout", sets)
    replace(c10d, "_add_ephemeral_timeout_for_all_pgs", extends)
