"""What a set of ranks is asked to do."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from rankwise.config.settings import MAX_WORLD_SIZE
from rankwise.devices.device import Device
from rankwise.dry.plan import MAX_DRY_WORLD_SIZE, DryRun
from rankwise.instruments.scope import Scope, codes_off
from rankwise.support.errors import UsageError
from rankwise.support.frames import own_packages


class Task(Protocol):
    """Pickled and sent to every rank, which passes it the `Rank` that it runs in."""

    def prepare(self, rank: Any) -> None:
        """Runs before the group is made, the instruments start and the clock runs."""

    def run(self, rank: Any) -> None:
        """Returning is a pass, unless `rank.fail` or `rank.skip` was called."""


@dataclass(frozen=True)
class Job:
    task: Task
    device: Device
    size: int
    backend: str | None = None
    init: bool = True
    """Whether Rankwise selects each rank's device and makes the default group."""
    selects_device: bool = False
    """Whether it selects the device even without `init`."""
    timeout: float = 0
    """Seconds; 0 is no limit."""
    sanitize: bool = True
    ignore: frozenset[str] = frozenset()
    packages: frozenset[str] = field(default_factory=own_packages)
    """Those in force where the job is made, since that process reads the ranks' stacks too."""
    track_memory: bool = False
    reuse: bool = False
    is_script: bool = False
    """Scripts end as under torchrun: each in its own time, and with any exit of status 0."""
    may_crash: bool = False
    """For a test whose ranks exit or are killed on purpose."""
    strict: bool = False
    """Warnings fail it too."""
    is_device_named: bool = False
    """The user asked for this device, so ranks that never use it are worth a warning."""
    hears_every_rank: bool = False
    """For a test whose failure may be excused. After a fault the other ranks run on, to fail in their way."""
    dry: DryRun | None = None
    """The ranks run without data or peers."""

    def __post_init__(self) -> None:
        check_world_size(self.size, MAX_WORLD_SIZE if self.dry is None else MAX_DRY_WORLD_SIZE)

    @property
    def ignored_codes(self) -> frozenset[str]:
        ignored = codes_off(self.ignore, sanitize=self.sanitize)
        # Made-up values cannot be compared.
        return ignored if self.dry is None else ignored | {"replica-divergence"}

    @property
    def scope(self) -> Scope:
        return Scope(
            self.device,
            self.size,
            self.ignored_codes,
            must_see_leaks=self.reuse,
            packages=self.packages,
            tracks_memory=self.track_memory,
        )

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
    attempt: int = 0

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


def check_world_size(size: object, limit: int = MAX_WORLD_SIZE) -> int:
    if isinstance(size, bool) or not isinstance(size, int) or size < 1:
        raise UsageError(f"a world size must be a whole number from 1 up, not {size!r}")
    if size > limit:
        raise UsageError(f"a world size of {size} is past the limit of {limit}")
    return size
