"""Gives another backend the name, the class and the methods of one of torch's own, such as NCCL."""

import functools
import itertools
import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from rankwise._torch.device.custom_device import MakeBackend

_Backend: Any = torch._C._distributed_c10d.Backend

_uids: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()
_next_uid = itertools.count()


class Options:
    """What NCCL's and XCCL's have in common."""

    def __init__(self, is_high_priority_stream: bool = False) -> None:
        self.is_high_priority_stream = is_high_priority_stream
        self.global_ranks_in_group: list[int] = []
        self.group_name = ""
        self._timeout = dist.constants.default_pg_timeout


def replace_backend(
    name: str, make: MakeBackend, class_members: dict[str, Any], instance_members: dict[str, Any]
) -> None:
    """A class such as `ProcessGroupNCCL`. The instance's members are as for `add_members`."""

    class IsBackend(type):
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, _Backend) and instance.name() == name

    def new(cls: Any, store: dist.Store, rank: int, size: int, options: Any = None) -> Any:
        timeout = options if isinstance(options, timedelta) else (options or cls.Options())._timeout
        return make(store, rank, size, timeout)

    class_name = f"ProcessGroup{name.upper()}"
    stand_in = IsBackend(class_name, (), {"__new__": new, "Options": Options, **class_members})
    add_members(name, _shared_members() | instance_members)
    vars(dist.distributed_c10d)[f"_{name.upper()}_AVAILABLE"] = True
    for module in (dist, dist.distributed_c10d, torch._C._distributed_c10d):
        vars(module)[class_name] = stand_in
    # DDP's logger insists on the vendor's timer, which is compiled out.
    logger: Any = dist.Logger
    logger.set_runtime_stats_and_log = lambda self: None


def add_members(backend_name: str, members: dict[str, Any]) -> None:
    """Each is a property, or takes the backend first. Those that torch has for every backend are left."""
    for name, member in members.items():
        if not hasattr(_Backend, name):
            setattr(_Backend, name, property(functools.partial(_bind, backend_name, name, member)))


def _shared_members() -> dict[str, Any]:
    return {
        "_is_initialized": lambda backend: True,
        "_set_default_timeout": lambda backend, timeout: backend.set_timeout(timeout),
        "uid": property(_uid_of),
    }


def _bind(backend_name: str, name: str, member: Any, backend: Any) -> Any:
    """The backend is of the class that all backends share, and the others must not gain the member."""
    if backend.name() != backend_name:
        raise AttributeError(f"the backend {backend.name()} has no {name}")
    return member.__get__(backend) if isinstance(member, property) else functools.partial(member, backend)


def _uid_of(backend: Any) -> int:
    if backend not in _uids:
        _uids[backend] = next(_next_uid)
    return _uids[backend]
