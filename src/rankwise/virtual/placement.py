"""Finds the ranks that allocate on another rank's device. No torch."""

from collections.abc import Sequence

import msgspec

from rankwise.records.checked import Checked
from rankwise.records.finding import Finding, Location, name_ranks
from rankwise.records.run import Attachment


class DeviceUse(msgspec.Struct, frozen=True):
    """What one rank says when its code has ended."""

    machine: str
    kind: str
    own_device: int
    first_uses: dict[int, tuple[Location, ...]]
    """Where it first allocated on each device."""


class PlacementWatcher:
    def __init__(self, size: int) -> None:
        self._running = set(range(size))
        self._placements: dict[int, DeviceUse] = {}

    def receive(self, rank: int, events: Sequence[bytes]) -> None:
        self._placements[rank] = msgspec.msgpack.decode(events[-1], type=DeviceUse)

    def rank_ended(self, rank: int, *, cleanly: bool) -> None:
        self._running.discard(rank)

    def poll(self, now: float) -> Sequence[Finding]:
        if self._running:
            return ()
        placements, self._placements = dict(sorted(self._placements.items())), {}
        owners = {(placement.machine, placement.own_device): rank for rank, placement in placements.items()}
        findings = (_trespass(placements, owner, *place) for place, owner in owners.items())
        return [finding for finding in findings if finding]

    def stranded(self) -> frozenset[int]:
        return frozenset()

    def leaked(self) -> bool:
        return False

    def attachments(self) -> Sequence[Attachment]:
        return ()

    def checked(self) -> Checked:
        return Checked()


def _trespass(placements: dict[int, DeviceUse], owner: int, machine: str, device: int) -> Finding | None:
    guests = {
        rank: placement.first_uses[device]
        for rank, placement in placements.items()
        if placement.machine == machine and placement.own_device != device and device in placement.first_uses
    }
    if not guests:
        return None
    name = f"{placements[owner].kind}:{device}"
    return Finding(
        code="wrong-device",
        severity="warning",
        message=f"{name_ranks(guests)} allocated on {name}, the device of rank {owner}",
        hint="on a GPU that costs the other rank memory, for the tensor and for a whole context. Call "
        "torch.accelerator.set_device_index(local_rank) first, and give torch.load a map_location.",
        ranks=tuple(guests),
        locations=tuple(at for locations in guests.values() for at in locations),
    )
