"""How a checker joins a run: an `Instrument` inside each rank and, if it needs one, a `Watcher` outside.

An instrument or watcher that raises is switched off. The program runs on, and the run fails at its end.
"""

from collections.abc import Sequence
from typing import Protocol

from rankwise.records.checked import Checked
from rankwise.records.finding import Finding
from rankwise.records.run import Attachment


class Reporter(Protocol):
    """An instrument's line out of its rank. Any thread may use it."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    @property
    def device(self) -> str:
        """The rank's own device, such as `cpu` or `cuda:1`."""

    def wants(self, code: str) -> bool:
        """False where the user has switched the code off: for the project, the test or the present block."""

    def report(self, finding: Finding) -> None:
        """Send a finding, unless its code is off. An error fails the run; the rank's code carries on."""

    def attach(self, attachment: Attachment) -> None:
        """Keep data for the run record and the report."""

    def publish(self, event: bytes) -> None:
        """Send an event to this instrument's watcher. It arrives even if the rank dies on the next line."""

    def crashed(self, error: Exception) -> None:
        """Say that one of the instrument's own callbacks raised. It is reported and stopped."""


class Instrument(Protocol):
    """Made anew for each test or script. With `reuse=True`, several live one after another in a process."""

    def start(self, reporter: Reporter) -> None:
        """Called before any of the user's code, and after the default group is made if Rankwise makes it."""

    def explain(self, error: BaseException) -> Finding | None:
        """The finding to show in place of an exception that ended the user's code, if the cause is known."""

    def finish(self) -> None:
        """The user's code has ended without an error: report what it left undone."""

    def stop(self) -> None:
        """Detach. Always called, and last."""


class Watcher(Protocol):
    """Sees the events of all ranks, in a process that may not have torch."""

    def receive(self, rank: int, events: Sequence[bytes]) -> None:
        """Each rank's events come in the order published; there is no order between ranks."""

    def rank_ended(self, rank: int, *, cleanly: bool) -> None:
        """The rank will publish no more. Not `cleanly`: it failed, skipped or died, which is reported."""

    def poll(self, now: float) -> Sequence[Finding]:
        """New findings. Called many times a second and once at the end; an error stops the ranks."""

    def stranded(self) -> frozenset[int]:
        """The ranks that can never go on, because they wait for one that did not end cleanly."""

    def leaked(self) -> bool:
        """Whether work is left in flight, so that these ranks must not be used again."""

    def attachments(self) -> Sequence[Attachment]:
        """Data for the run record, asked for at the end."""

    def checked(self) -> Checked:
        """What this checker has looked at so far. `Watchers` adds the number of ranks."""
