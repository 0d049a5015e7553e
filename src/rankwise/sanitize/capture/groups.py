"""The process groups that this rank uses, under names that all ranks share."""

import weakref
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from rankwise._torch.comm.registry import backend_name, label_of, members_of
from rankwise.devices.profile import Profile, profile_of_backend
from rankwise.records import comm
from rankwise.sanitize.capture.outlet import Outlet


@dataclass(slots=True, eq=False)
class Group:
    key: str
    label: str
    members: list[int]
    place: int
    """This rank's index in `members`."""
    shared: bool
    """False in a world that is not the run's, whose ranks the matcher cannot identify."""
    is_bound: bool
    """It was made with `device_id=`."""
    backends: dict[torch.device, Profile | None] = field(default_factory=dict)


class Groups:
    def __init__(self, outlet: Outlet) -> None:
        self._outlet = outlet
        self._known: dict[int, tuple[Group | None, weakref.ref[dist.ProcessGroup]]] = {}
        # Group names start again with each default group.
        self._worlds = 0
        self._open: set[str] = set()

    def find(self, handle: dist.ProcessGroup) -> Group | None:
        """None for a group that is none of c10d's. No reference is kept: it would hold the sockets open."""
        known = self._known.get(id(handle))
        if known is None or known[1]() is not handle:
            known = self._known[id(handle)] = self._describe(handle), weakref.ref(handle)
        return known[0]

    def profile(self, group: Group, handle: dist.ProcessGroup, device: torch.device) -> Profile | None:
        if device not in group.backends:
            name = backend_name(handle, device)
            group.backends[device] = None if name is None else profile_of_backend(name)
        return group.backends[device]

    def creating(
        self, name: str, rank: int | None, size: int, members: list[int], backend: str
    ) -> str | None:
        """The key of a group that is about to be made, if the matcher should hear of it."""
        reporter = self._outlet.reporter
        if "fake" in backend or not (self._in_the_runs_world() if members else size == reporter.size):
            return None
        if not members:
            self._worlds += 1
            if rank != reporter.rank:
                self._outlet.publish(comm.Withdrawn())
        self._open.add(key := f"{self._worlds}/{name}")
        return key

    def closing(self, name: str | None) -> tuple[str, ...]:
        closed = {key for key in self._open if name is None or key == f"{self._worlds}/{name}"}
        self._open -= closed
        return tuple(closed)

    def listed(self, members: list[int]) -> tuple[int, ...]:
        return () if members == list(range(self._outlet.reporter.size)) else tuple(members)

    def _in_the_runs_world(self) -> bool:
        reporter = self._outlet.reporter
        world = dist.group.WORLD
        return world is not None and (world.rank(), world.size()) == (reporter.rank, reporter.size)

    def _describe(self, handle: dist.ProcessGroup) -> Group | None:
        members = members_of(handle)
        if members is None:
            return None
        key = f"{self._worlds}/{handle.group_name}"
        is_bound = handle.bound_device_id is not None
        group = Group(key, label_of(handle), members, handle.rank(), self._in_the_runs_world(), is_bound)
        if group.shared:
            self._open.add(key)
            self._outlet.publish(comm.GroupUsed(key, group.label, self.listed(members)))
        return group
