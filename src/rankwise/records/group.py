"""Failures that share a cause, as triage finds them and reports show them."""

from typing import Literal

import msgspec

from rankwise.records.finding import Finding, Location
from rankwise.records.run import Environment

GroupStatus = Literal["new", "known", "flaky", "on-base", "infrastructure"]


class Labels(msgspec.Struct, frozen=True, kw_only=True):
    symptom: str
    module: tuple[str, ...] = ()
    device: tuple[str, ...] = ()
    dtype: tuple[str, ...] = ()

    @property
    def words(self) -> tuple[str, ...]:
        return (self.symptom, *self.module, *self.device, *self.dtype)


class Duplicate(msgspec.Struct, frozen=True):
    """A known failure that is much like a new one."""

    issue: str
    reason: str


class Group(msgspec.Struct, frozen=True, kw_only=True):
    cause: str
    status: GroupStatus
    tests: tuple[str, ...]
    """Each failed test or subtest. Empty when the job failed outside any test."""
    ranks: tuple[int, ...]
    """The ranks at fault, without those that only lost a peer."""
    labels: Labels
    evidence: tuple[str, ...] = ()
    location: Location | None = None
    issues: tuple[str, ...] = ()
    duplicates: tuple[Duplicate, ...] = ()
    details: str = ""
    """The stack and whole message of one of the failures."""
    reproduce: str = ""
    """A shell command."""
    environment: Environment = Environment()
    is_device_limit: bool = False
    """The virtual device lacks what the tests need. They have not passed, but the fault is not theirs."""


class Skips(msgspec.Struct, frozen=True, kw_only=True):
    """The tests that were skipped for one reason."""

    reason: str
    count: int
    tests: tuple[str, ...] = ()
    """Empty when a log only counts them."""
    is_device_limit: bool = False


class Difference(msgspec.Struct, frozen=True, kw_only=True):
    """The tests whose verdicts differ between devices in one way, and for one cause."""

    cause: str
    """From the device with the worst verdict."""
    verdicts: dict[str, str]
    """By device: a status, or `not run`."""
    tests: tuple[str, ...]
    """Without the device in their ids."""
    location: Location | None = None
    evidence: tuple[str, ...] = ()
    """The warnings that only that device gave."""


class Triage(msgspec.Struct, frozen=True, kw_only=True):
    groups: tuple[Group, ...]
    """Largest first."""
    findings: tuple[Finding, ...]
    """What is wrong with the run as a whole or with the known failures."""
    counts: dict[str, int]
    """The number of tests with each status."""
    skips: tuple[Skips, ...] = ()
    """Largest first."""
    differences: tuple[Difference, ...] = ()
    """Failures first, and then largest first."""

    @property
    def is_red(self) -> bool:
        has_new = any(group.status == "new" for group in self.groups)
        return has_new or any(finding.severity == "error" for finding in self.findings)
