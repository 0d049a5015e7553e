"""What a dry run is asked, beyond the job itself."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from rankwise.support.errors import UsageError
from rankwise.support.units import parse_size

MAX_DRY_WORLD_SIZE = 16_384
DEFAULT_MEMORY = "80GiB"
DEFAULT_STEPS = 2
DEFAULT_PER_MACHINE = 8
ALLOCATORS = ("classic", "expandable")

_MOST_PER_MACHINE = 127


@dataclass(frozen=True)
class DryRun:
    memory: int = parse_size(DEFAULT_MEMORY)
    allocator: str | None = None
    """None leaves the choice to `PYTORCH_ALLOC_CONF`."""
    ranks: tuple[int, ...] | Literal["all"] | None = None
    """None for representatives."""
    steps: int | None = DEFAULT_STEPS
    """None lets the program run to its end."""
    per_machine: int = DEFAULT_PER_MACHINE
    allowance: int | None = None
    """In place of the estimate of what lies outside the allocator."""

    def __post_init__(self) -> None:
        if self.memory <= 0:
            raise UsageError("the memory of a device must be more than 0")
        if self.allocator not in (None, *ALLOCATORS):
            raise UsageError(f"the allocator must be classic or expandable, not {self.allocator!r}")
        if type(self.per_machine) is not int or not 1 <= self.per_machine <= _MOST_PER_MACHINE:
            raise UsageError(
                f"a machine can have from 1 to {_MOST_PER_MACHINE} devices, not {self.per_machine}"
            )

    def check_ranks(self, size: int) -> None:
        for rank in self.ranks if isinstance(self.ranks, tuple) else ():
            if not 0 <= rank < size:
                raise UsageError(f"there is no rank {rank} in a world of {size}")


def plan_from(given: Mapping[str, Any]) -> DryRun:
    """From the command's options, or from the marker's."""
    ranks, allowance = given.get("ranks"), given.get("allowance")
    return DryRun(
        memory=parse_size(given.get("memory", DEFAULT_MEMORY)),
        allocator=given.get("allocator"),
        ranks=None if ranks is None else _read_ranks(ranks),
        steps=given["steps"],
        per_machine=given.get("per_machine", DEFAULT_PER_MACHINE),
        allowance=None if allowance is None else parse_size(allowance),
    )


def _read_ranks(listed: object) -> tuple[int, ...] | Literal["all"]:
    """`all`, or numbers such as `0,7` and `0-3,127`."""
    given = ",".join(map(str, listed)) if isinstance(listed, list | tuple | range) else str(listed)
    if given.strip().lower() == "all":
        return "all"
    ranks: dict[int, None] = {}
    for part in given.split(","):
        ends = [end.strip() for end in part.split("-")]
        is_well_formed = len(ends) <= 2 and all(end.isdecimal() and len(end) < 7 for end in ends)
        if not is_well_formed or int(ends[0]) > int(ends[-1]):
            raise UsageError(f"the ranks must be all, or numbers such as 0,7 or 0-3, not {given!r}")
        ranks.update(dict.fromkeys(range(int(ends[0]), int(ends[-1]) + 1)))
    return tuple(ranks)
