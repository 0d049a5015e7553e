"""What c10d knows about its process groups and does not tell in public."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

_TAGGED_BACKENDS = ("gloo", "mpi", "ucc")


class BackendInfo(NamedTuple):
    name: str
    has_tags: bool
    """NCCL and its kin ignore tags, and pair sends and receives by their order alone."""


def members_of(group: dist.ProcessGroup) -> list[int] | None:
    """Global ranks in the group's own order. None for a group that c10d did not make, or a fake one."""
    ranks = c10d._world.pg_group_ranks.get(group)
    if ranks is None or "fake" in str(c10d._world.pg_map.get(group, ("fake",))[0]):
        return None
    return sorted(ranks, key=ranks.__getitem__)


def label_of(group: dist.ProcessGroup) -> str:
    if group is dist.GroupMember.WORLD:
        return "the default group"
    description = group.group_desc
    return f"group {group.group_name[:8] if description in ('', 'undefined') else description}"


def backend_for(group: dist.ProcessGroup, device: torch.device) -> BackendInfo | None:
    """None if the group has no backend for the device, which the call itself will say."""
    try:
        backend = group._get_backend(device)
    except RuntimeError:
        return None
    name = str(backend.name()).lower()
    return BackendInfo(name, name in _TAGGED_BACKENDS)


def source_of(work: dist.Work) -> int:
    """The rank in its group that a finished receive came from."""
    return int(work._source_rank())
