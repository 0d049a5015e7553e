"""What `ProcessGroupNCCL` has, and other vendors' backends lack."""

import functools
import zlib
from collections.abc import Callable
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from rankwise._torch.device import backend_disguise
from rankwise._torch.device.custom_device import MakeBackend

UNSUPPORTED = (
    *("_comm_ptr", "_start_time_estimate", "_end_time_estimate", "_set_enable_nan_check"),
    *("_verify_work_timeout", "comm_split_count", "register_mem_pool", "deregister_mem_pool"),
)

_VERSION = (2, 27, 0)
_TIMEOUT = timedelta(minutes=10)


class _Options(backend_disguise.Options):
    def __init__(self, is_high_priority_stream: bool = False) -> None:
        super().__init__(is_high_priority_stream)
        self.config = SimpleNamespace()
        self.split_from = None
        self.split_color = 0
        self._timeout = _TIMEOUT


def replace_nccl(make: MakeBackend, unsupported: Callable[[str], str]) -> None:
    """`unsupported` words the error for something that cannot be done."""

    def refuse(name: str, *arguments: object, **options: object) -> None:
        raise NotImplementedError(unsupported(f"ProcessGroupNCCL.{name}"))

    members = _members() | {name: functools.partial(refuse, name) for name in UNSUPPORTED}
    of_class: dict[str, Any] = {"Options": _Options, "NCCLConfig": SimpleNamespace}
    for number, policy in enumerate(("DEFAULT", "EFFICIENCY", "ZERO")):
        of_class[f"NCCL_CTA_POLICY_{policy}"] = number
    for name in ("get_build_nccl_version", "get_runtime_nccl_version"):
        members[name] = lambda backend: _VERSION
        of_class[name] = staticmethod(lambda: _VERSION)
    backend_disguise.replace_backend("nccl", make, of_class, members)
    for module in (dist.distributed_c10d, dist.constants):
        vars(module)["default_pg_nccl_timeout"] = _TIMEOUT
    major, minor, patch = _VERSION
    vars(torch._C).update(_nccl_version=lambda: major << 32 | minor << 16 | patch, _nccl_version_suffix=bytes)
    vars(torch._C._distributed_c10d).setdefault("_hash_tensors", _hash_tensors)


def _members() -> dict[str, Any]:
    return {
        "_group_end": _end_group,
        "_group_start": lambda backend: backend._start_coalescing(),
        "bound_device_id": property(lambda backend: dist.group.WORLD and dist.group.WORLD.bound_device_id),
        "get_error": lambda backend: torch._C._distributed_c10d.ErrorType.SUCCESS,
    }


def _end_group(backend: Any) -> None:
    backend._end_coalescing()


def _hash_tensors(tensors: list[torch.Tensor]) -> int:
    """Object collectives log this in debug mode, wherever there is NCCL."""
    return zlib.crc32(b"".join(tensor.cpu().numpy().tobytes() for tensor in tensors))
