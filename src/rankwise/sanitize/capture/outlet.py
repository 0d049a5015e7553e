"""The rank's line to the runner and to the matcher."""

import contextlib
import itertools
import time
from collections.abc import Iterable, Iterator

from rankwise.records import comm
from rankwise.records.finding import Finding, FindingError, Location, Severity, locate
from rankwise.records.ignoring import is_ignored
from rankwise.records.instrument import Reporter
from rankwise.support.frames import Line, Route

__tracebackhide__ = True


class Outlet:
    def __init__(self, reporter: Reporter) -> None:
        self.reporter = reporter
        self.next_id = itertools.count().__next__
        self.started = time.monotonic()
        self._warned: set[tuple[str, tuple[Location, ...]]] = set()

    def publish(self, event: comm.Event) -> None:
        self.reporter.publish(comm.encode(event))

    def finding(
        self,
        code: str,
        message: str,
        hint: str,
        places: Iterable[tuple[Route | Line | None, str]],
        severity: Severity = "error",
    ) -> Finding:
        """Messages name no rank, so that ranks with the same fault are folded into one finding."""
        rank = self.reporter.rank
        locations = tuple(at for line, note in places for at in locate(line, rank, note))
        return Finding(
            code=code, severity=severity, message=message, hint=hint, ranks=(rank,), locations=locations
        )

    def report(self, finding: Finding) -> bool:
        """False if the code is switched off, or the warning was given before."""
        key = (finding.code, finding.locations)
        if is_ignored(finding) or key in self._warned:
            return False
        if finding.severity == "error":
            self.publish(comm.Withdrawn(finding))
        else:
            self._warned.add(key)
        self.reporter.report(finding)
        return True

    def stop_at(self, finding: Finding) -> None:
        """Report an error and keep the faulty operation from running."""
        if self.report(finding):
            raise FindingError(finding)

    def crashed(self, error: Exception) -> None:
        """A bug of ours must not change what the program does."""
        if isinstance(error, FindingError):
            raise error
        self.reporter.crashed(error)

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        try:
            yield
        except FindingError:
            raise
        except Exception as error:
            self.reporter.crashed(error)
