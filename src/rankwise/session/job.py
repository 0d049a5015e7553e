"""What a set of ranks is asked to do."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from rankwise.config.settings import MAX_WORLD_SIZE
from rankwise.records.codes import communication
from rankwise.records.errors import UsageError

if TYPE_CHECKING:
    from rankwise.session.rank import Rank


@dataclass(frozen=True)
class Device:
    name: str
    """As the user writes it: `cpu`, `virtual`, `cuda`..."""
    kind: str
    """As torch knows it."""
    backend: str
    count: int
    """For a device that is not real, the number to offer unless a test needs more."""
    is_real: bool = False
    memory: str | int = 0
    """The capacity of each virtual device."""

    @property
    def is_virtual(self) -> bool:
        return self.kind != "cpu" and not self.is_real


class Task(Protocol):
    """Pickled and sent to every rank."""

    def prepare(self, rank: "Rank") -> None:
        """Runs before the group is made, the instruments start and the clock runs."""

    def run(self, rank: "Rank") -> None:
        """Returning is a pass, unless `rank.fail` or `rank.skip` was called."""


@dataclass(frozen=True)
class Job:
    task: Task
    device: Device
    size: int
    backend: str | None = None
    init: bool = True
    """Whether Rankwise selects each rank's device and makes the default group."""
    timeout: float = 0
    """Seconds; 0 is no limit."""
    sanitize: bool = True
    ignore: frozenset[str] = frozenset()
    reuse: bool = False
    is_script: bool = False
    """Scripts end as under torchrun: each in its own time, and with any exit of status 0."""
    may_crash: bool = False
    """For a test whose ranks exit or are killed on purpose."""

    def __post_init__(self) -> None:
        check_world_size(self.size)

    @property
    def ignored_codes(self) -> frozenset[str]:
        return self.ignore if self.sanitize else self.ignore | {code.name for code in communication.CODES}

    @property
    def crew_key(self) -> tuple[Device, int, str | None, bool]:
        """Jobs with equal keys can run on the same ranks."""
        return self.device, self.size, self.backend, self.init


@dataclass(frozen=True)
class Placement:
    """One machine's part in a job, and where the job's store is."""

    first_rank: int
    local_size: int
    machine: int
    machines: int
    address: str
    port: int
    run_id: str

    @property
    def ranks(self) -> range:
        return range(self.first_rank, self.first_rank + self.local_size)


@dataclass(frozen=True)
class Assignment:
    """One rank's part in a job."""

    job: Job
    rank: int
    local_rank: int
    tmp_path: Path
    environment: Mapping[str, str] = field(default_factory=dict)


def check_world_size(size: object) -> int:
    if isinstance(size, bool) or not isinstance(size, int) or size < 1:
        raise UsageError(f"a world size must be a whole number from 1 up, not {size!r}")
    if size > MAX_WORLD_SIZE:
        raise UsageError(f"a world size of {size} is past the limit of {MAX_WORLD_SIZE}")
    return size
