"""What a dry run learns of each rank, and its answer. These types are also the JSON of `rankwise dry-run`."""

import msgspec

from rankwise.records.finding import Finding
from rankwise.records.memory import DeviceTimeline


class Saving(msgspec.Struct, frozen=True):
    bytes: int
    """The most that it can save."""
    advice: str


class MadeUpRead(msgspec.Struct, frozen=True):
    """A line that looked at a value, or at a size, that the dry run made up."""

    path: str
    line: int
    what: str
    count: int


class Traffic(msgspec.Struct, frozen=True):
    """One rank's calls of one kind in one group, during one step."""

    group: str
    members: int
    op: str
    calls: int
    bytes: int
    """Of the whole tensors: a gather counts what it returns, and a scatter what it is given."""


class Simulated(msgspec.Struct, frozen=True, kw_only=True):
    rank: int
    peak_bytes: int
    """As `max_memory_allocated` counts on the virtual device."""
    peak_active_bytes: int
    peak_reserved_bytes: int
    allowance_bytes: int
    spare_bytes: int
    """Negative for what is lacking."""
    fits: bool
    steps: int


class RankAccount(msgspec.Struct, frozen=True, kw_only=True):
    """All that one rank says of its memory."""

    figures: Simulated
    allocator: str
    retries: int
    """How often the allocator had to give its cache back."""
    allowance: dict[str, int]
    phases: dict[str, int]
    """The most that was active in each."""
    modules: dict[str, int]
    """What each held at the peak."""
    timeline: DeviceTimeline
    savings: tuple[Saving, ...]
    reads: tuple[MadeUpRead, ...]
    notes: tuple[str, ...]
    findings: tuple[Finding, ...]
    is_whole: bool
    """It did not end before the training that it had set up."""


class RankKind(msgspec.Struct, frozen=True, kw_only=True):
    """Ranks with nearly the same peak."""

    ranks: tuple[int, ...]
    account: RankAccount
    """Of the one that has the least to spare."""
    traffic: tuple[Traffic, ...]


class Answer(msgspec.Struct, frozen=True, kw_only=True):
    world_size: int
    memory_bytes: int
    steps_asked: int | None
    simulated: tuple[Simulated, ...]
    kinds: tuple[RankKind, ...]
    """The one that has the least to spare comes first."""
    reads: tuple[MadeUpRead, ...]
    notes: tuple[str, ...]
    is_whole: bool
    """No rank failed or was stopped before its steps were done."""

    @property
    def fits(self) -> bool | None:
        """None where the run did not get far enough to tell."""
        if not all(figures.fits for figures in self.simulated):
            return False
        return True if self.is_whole and self.kinds else None
