"""What the supervisor learns of a job."""

from dataclasses import dataclass, field
from typing import Any

from rankwise.launch.output import Transcript
from rankwise.launch.process.stacks import Stack
from rankwise.records.checked import Checked
from rankwise.records.dry import Answer
from rankwise.records.finding import Finding
from rankwise.records.run import Attachment
from rankwise.session.messages import Data, Failure, Skip


@dataclass
class RankState:
    rank: int
    started: bool = False
    returned: bool = False
    """It only waits for its device."""
    finished: bool = False
    reusable: bool = False
    released: bool = False
    stopped: bool = False
    """The supervisor ended it."""
    failures: list[Failure] = field(default_factory=list)
    skip: Skip | None = None
    exit_status: int | None = None
    crashed: bool = False
    stack: Stack = field(default_factory=Stack)
    data: list[Data] = field(default_factory=list)

    @property
    def has_concluded(self) -> bool:
        """It has failed or skipped, though it may still be cleaning up."""
        return bool(self.failures) or self.skip is not None

    @property
    def is_busy(self) -> bool:
        return not self.finished and self.exit_status is None

    @property
    def own_failures(self) -> list[Failure]:
        return [failure for failure in self.failures if not failure.lost_peer]

    def values(self, topic: str) -> list[Any]:
        return [data.value for data in self.data if data.topic == topic]


@dataclass
class Result:
    ranks: list[RankState]
    transcript: Transcript
    findings: list[Finding] = field(default_factory=list)
    """From instruments and watchers, and a time-out."""
    of_children: list[Finding] = field(default_factory=list)
    """From the checkers in the processes that the ranks started. Their ranks are those of other worlds."""
    child_casualties: list[Finding] = field(default_factory=list)
    """How such processes failed or died. A test may expect that, so it is told only if the test fails."""
    attachments: list[Attachment] = field(default_factory=list)
    checked: Checked = field(default_factory=Checked)
    answer: Answer | None = None
    """For a dry run, whose `ranks` are only those that ran."""
    duration: float = 0.0
    reusable: bool = False
