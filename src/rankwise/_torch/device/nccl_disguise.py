"""Gives another backend the name, the class and the methods of `ProcessGroupNCCL`."""

import functools
import itertools
import weakref
import zlib
from collections.abc import Callable
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from rankwise._torch.device.custom_device import MakeBackend

UNSUPPORTED = (
    *("_comm_ptr", "_start_time_estimate", "_end_time_estimate", "_set_enable_nan_check"),
    *("_verify_work_timeout", "comm_split_count", "register_mem_pool", "deregister_mem_pool"),
)

_VERSION = (2, 27, 0)
_TIMEOUT = timedelta(minutes=10)
_Backend: Any = torch._C._distributed_c10d.Backend

_uids: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()
_next_uid = itertools.count()


class _Options:
    def __init__(self, is_high_priority_stream: bool = False) -> None:
        self.is_high_priority_stream = is_high_priority_stream
        self.config = SimpleNamespace()
        self.split_from = None
        self.split_color = 0
        self.global_ranks_in_group: list[int] = []
        self.group_name = ""
        self._timeout = _TIMEOUT


class _IsNccl(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _Backend) and instance.name() == "nccl"


def replace_nccl(make: MakeBackend, unsupported: Callable[[str], str]) -> None:
    """`unsupported` words the error for something that cannot be done."""

    class ProcessGroupNCCL(metaclass=_IsNccl):
        Options = _Options
        NCCLConfig = SimpleNamespace
        NCCL_CTA_POLICY_DEFAULT, NCCL_CTA_POLICY_EFFICIENCY, NCCL_CTA_POLICY_ZERO = range(3)
        get_build_nccl_version = get_runtime_nccl_version = staticmethod(lambda: _VERSION)

        def __new__(cls, store: dist.Store, rank: int, size: int, options: Any = None) -> Any:
            timeout = options if isinstance(options, timedelta) else (options or _Options())._timeout
            return make(store, rank, size, timeout)

    def refuse(name: str, *arguments: object, **options: object) -> None:
        raise NotImplementedError(unsupported(f"ProcessGroupNCCL.{name}"))

    members = _members() | {name: functools.partial(refuse, name) for name in UNSUPPORTED}
    for name in ("get_build_nccl_version", "get_runtime_nccl_version"):
        members[name] = lambda backend: _VERSION
    for name, member in members.items():
        if not hasattr(_Backend, name):
            setattr(_Backend, name, property(functools.partial(_bind, ProcessGroupNCCL, name, member)))
    vars(dist.distributed_c10d).update(
        ProcessGroupNCCL=ProcessGroupNCCL, _NCCL_AVAILABLE=True, default_pg_nccl_timeout=_TIMEOUT
    )
    vars(dist.constants)["default_pg_nccl_timeout"] = _TIMEOUT
    for module in (dist, torch._C._distributed_c10d):
        vars(module)["ProcessGroupNCCL"] = ProcessGroupNCCL
    major, minor, patch = _VERSION
    vars(torch._C).update(_nccl_version=lambda: major << 32 | minor << 16 | patch, _nccl_version_suffix=bytes)
    vars(torch._C._distributed_c10d).setdefault("_hash_tensors", _hash_tensors)
    # DDP's logger insists on a CUDA timer, which is compiled out.
    logger: Any = dist.Logger
    logger.set_runtime_stats_and_log = lambda self: None


def _members() -> dict[str, Any]:
    return {
        "_add_ephemeral_timeout": _extend_timeout,
        "_group_end": _end_group,
        "_group_start": lambda backend: backend._start_coalescing(),
        "_is_initialized": lambda backend: True,
        "_set_default_timeout": lambda backend, timeout: backend.set_timeout(timeout),
        "bound_device_id": property(lambda backend: dist.group.WORLD and dist.group.WORLD.bound_device_id),
        "get_error": lambda backend: torch._C._distributed_c10d.ErrorType.SUCCESS,
        "uid": property(_uid_of),
    }


def _bind(nccl: type, name: str, member: Any, backend: Any) -> Any:
    """The backend is of the class that all backends share, and the others must not gain the member."""
    if not isinstance(backend, nccl):
        raise AttributeError(f"the backend {backend.name()} has no {name}")
    return member.__get__(backend) if isinstance(member, property) else functools.partial(member, backend)


def _extend_timeout(backend: Any, timeout: timedelta) -> None:
    """NCCL takes the extension back after the next collective. Here it stays."""
    backend.set_timeout(_TIMEOUT + timeout)


def _end_group(backend: Any) -> None:
    backend._end_coalescing()


def _uid_of(backend: Any) -> int:
    if backend not in _uids:
        _uids[backend] = next(_next_uid)
    return _uids[backend]


def _hash_tensors(tensors: list[torch.Tensor]) -> int:
    """Object collectives log this in debug mode, wherever there is NCCL."""
    return zlib.crc32(b"".join(tensor.cpu().numpy().tobytes() for tensor in tensors))
