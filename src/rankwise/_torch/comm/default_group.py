"""Makes a default group that also serves the CPU behave like one that has only the device's backend.

Given `cpu:gloo,cuda:nccl`, torch sends barriers and Python objects to gloo, and `get_backend()` returns that
whole string. A program that is written for `nccl` expects neither.
"""

import functools
import inspect
import os
import sys
import threading
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from rankwise._torch.comm.registry import backend_name, barrier_options
from rankwise._torch.patching import replace, required, wrap_method
from rankwise.support.frames import walk

__tracebackhide__ = True

_CHECKPOINTING = os.path.join(os.path.dirname(dist.__file__), "checkpoint", "")

_groups: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()
"""The default group, and those that inherit its backends."""


class _OnHost(required(c10d, "BarrierOptions")):  # type: ignore[misc]
    pass


def put_device_first(device_type: str, backend: str) -> None:
    """Call this once, when the default group has just been made. `get_backend()` will return `backend`."""
    group, both_backends = dist.group.WORLD, dist.get_backend()
    assert group is not None
    on_host, on_device = (backend_name(group, torch.device(kind)) for kind in ("cpu", device_type))
    if on_host is None or on_device in (None, on_host):
        return
    _adopt(group, backend)
    _hook_new_group(both_backends, backend)
    # Whoever names both backends expects objects on the host, where torch sends them.
    if backend != both_backends:
        _hook_objects(device_type)
    _hook_barrier(device_type)


def _adopt(group: dist.ProcessGroup, backend: str) -> None:
    _, store = c10d._world.pg_map[group]
    c10d._world.pg_map[group] = (dist.Backend(backend), store)
    _groups.add(group)


def _uses_device(group: dist.ProcessGroup | None) -> bool:
    """`async_save` needs a backend for the CPU exactly so that its thread stays off the device's."""
    if group not in _groups:
        return False
    if threading.current_thread() is threading.main_thread():
        return True
    return not any(path.startswith(_CHECKPOINTING) for path, _ in walk(sys._getframe()))


def _hook_new_group(both_backends: str, backend: str) -> None:
    def inherits(original: Any) -> Any:
        signature = inspect.signature(original)

        @functools.wraps(original)
        def new_group(*args: Any, **kwargs: Any) -> Any:
            given = signature.bind(*args, **kwargs).arguments
            if given.get("backend") or dist.group.WORLD not in _groups:
                return original(*args, **kwargs)
            group = original(**given | {"backend": both_backends})
            if isinstance(group, dist.ProcessGroup):
                _adopt(group, backend)
            return group

        return new_group

    replace(c10d, "_new_group_with_tag", inherits)


def _hook_objects(device_type: str) -> None:
    barrier_code = inspect.unwrap(c10d.barrier).__code__

    def chooses(original: Any) -> Any:
        @functools.wraps(original)
        def device_for_objects(group: dist.ProcessGroup | None = None) -> Any:
            # barrier() asks too, and would warn that the device has not been named.
            if sys._getframe(1).f_code is not barrier_code and _uses_device(group or dist.group.WORLD):
                return device_type
            return original(group)

        return device_for_objects

    replace(c10d, "_get_object_coll_device", chooses)


def _hook_barrier(device_type: str) -> None:
    """The group's barrier is the device's. One on gloo goes first, so that it covers CPU tensors too."""

    def meets(original: Any) -> Any:
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            options = barrier_options(args, kwargs)
            if options is None or isinstance(options, _OnHost) or not _uses_device(self):
                return original(self, *args, **kwargs)
            on_host = _OnHost()
            on_host.device, on_host.timeout, on_host.asyncOp = torch.device("cpu"), options.timeout, False
            work = self.barrier(on_host)
            if not options.asyncOp:
                work.wait()
            if not options.device_ids:
                options.device = torch.device(device_type)
            return original(self, *args, **kwargs)

        return method

    wrap_method(dist.ProcessGroup, "barrier", meets)
