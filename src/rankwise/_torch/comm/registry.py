"""What c10d knows about its process groups and does not tell in public."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from rankwise._torch.patching import require_defined_in, required


def require_collectives_in_c10d() -> None:
    """The sanitizer takes a call for the program's own only if it comes straight through that file."""
    names = ("all_reduce", "all_gather", "broadcast", "reduce_scatter", "all_to_all_single", "isend", "irecv")
    require_defined_in(c10d, [required(dist, name) for name in names])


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


def backend_name(group: dist.ProcessGroup, device: torch.device) -> str | None:
    """None if the group has no backend for the device, which the call itself will say."""
    try:
        backend = group._get_backend(device)
    except RuntimeError:
        return None
    return str(backend.name()).lower()


def source_of(work: dist.Work) -> int:
    """The rank in its group that a finished receive came from."""
    return int(work._source_rank())


def barrier_options(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Among the arguments of a group's `barrier` method. None for the forms that take no options."""
    options = args[0] if args else kwargs.get("opts")
    return options if isinstance(options, torch._C._distributed_c10d.BarrierOptions) else None
