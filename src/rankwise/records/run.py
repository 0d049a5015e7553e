"""What a run leaves behind. These types are the stored format: add fields with defaults, and remove none."""

from typing import Literal

import msgspec

from rankwise.records.finding import Finding, Location
from rankwise.records.gaps import Gaps

Status = Literal["passed", "failed", "error", "skipped", "xfailed", "xpassed"]
"""`error` is a failure outside the test's body: in collection, set-up or teardown."""

INCOMPLETE_RUN = "incomplete-run"
FAILED_OUTSIDE_TESTS = "failed-outside-tests"
RUN_CODES = (INCOMPLETE_RUN, FAILED_OUTSIDE_TESTS)
JUNIT_OWNER = "rankwise"
"""In JUnit XML, the class of the cases and the prefix of the properties that hold a run's findings."""

RankStatus = Literal["passed", "failed", "crashed", "skipped", "stopped"]
"""`stopped` is a rank that did nothing wrong but could not finish, because another had."""


class TimelineCall(msgspec.Struct, frozen=True, kw_only=True):
    """One communication call on one rank. Times are seconds from the start of the test."""

    rank: int
    op: str
    group: str = ""
    start: float
    end: float | None = None
    """None when the call never finished."""
    location: Location | None = None
    at_fault: bool = False
    waits_for: tuple[int, ...] = ()


class Timeline(msgspec.Struct, frozen=True, tag="timeline"):
    """The last communication calls of each rank."""

    calls: tuple[TimelineCall, ...]


class MemoryCurve(msgspec.Struct, frozen=True, kw_only=True, tag="memory"):
    rank: int | None = None
    device: str
    points: tuple[tuple[float, int, int], ...]
    """Seconds, allocated bytes and active bytes, thinned so that peaks survive."""
    peak_bytes: int
    budget_bytes: int | None = None


Attachment = Timeline | MemoryCurve | Gaps


class RankOutcome(msgspec.Struct, frozen=True):
    rank: int
    status: RankStatus
    error: str = ""
    errors: tuple[str, ...] = ()
    """Every error of its own, from every phase, but for those that a finding puts in other words."""


class Outcome(msgspec.Struct, frozen=True, kw_only=True, tag="outcome"):
    """One result of a test, a subtest or a script."""

    test: str
    """The pytest node id, or the script's path."""
    subtest: str = ""
    attempt: int = 0
    status: Status
    duration: float = 0.0
    device: str = ""
    """Empty, like `ranks`, for a test that does not run on ranks."""
    ranks: tuple[RankOutcome, ...] = ()
    message: str = ""
    """The error, such as `ValueError: no such key`, or the reason for a skip."""
    location: Location | None = None
    traceback: str = ""
    output: str = ""
    findings: tuple[Finding, ...] = ()
    attachments: tuple[Attachment, ...] = ()


class Environment(msgspec.Struct, frozen=True, kw_only=True):
    rankwise: str = ""
    python: str = ""
    torch: str = ""
    platform: str = ""
    command: tuple[str, ...] = ()
    directory: str = ""
    started: str = ""
    """ISO 8601, in UTC."""


class Run(msgspec.Struct, kw_only=True):
    environment: Environment
    outcomes: list[Outcome] = []
    exit_status: int | None = None
    """None when the run was cut off before its end."""
    findings: list[Finding] = []
    """About the run as a whole: tests that never ran, and failures that belong to no test."""
