"""What one file says about a run, whatever its format."""

import re
import sys
from collections import Counter
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from rankwise.records.finding import Finding, Location
from rankwise.records.run import INCOMPLETE_RUN, Environment, Outcome, Status
from rankwise.support.errors import UsageError
from rankwise.triage.causes import MAX_HEADLINE, Cause, cause_from
from rankwise.triage.names import file_of, title_of

MAX_TESTS = 2_000_000
UNEXPECTED_PASS = "unexpected-pass"

_MAX_RUN_FINDINGS = 20
_RUN_AGAIN = "tests that did not run or are not shown may fail too. Run the job again to its end."
_NOT_RUN = "[NOTRUN]"
_EXCUSE = re.compile(r"(known|flaky) failure <(.*?)>: ", re.DOTALL)
_PRECEDENCE: tuple[Status, ...] = ("skipped", "passed", "xpassed", "xfailed", "error", "failed")


class Excuse(msgspec.Struct, frozen=True):
    """Why pytest let a failure pass. It travels as the reason of an expected failure."""

    issue: str
    flaky: bool

    @classmethod
    def in_reason(cls, reason: str) -> "Excuse | None":
        found = _EXCUSE.search(reason)
        return cls(found[2], flaky=found[1] == "flaky") if found else None

    def as_reason(self, cause: Cause) -> str:
        return f"{'flaky' if self.flaky else 'known'} failure <{self.issue}>: {cause.headline}"


class Failure(msgspec.Struct, frozen=True, kw_only=True):
    test: str
    """Empty when the job failed outside any test."""
    subtest: str = ""
    device: str = ""
    cause: Cause
    in_collection: bool = False
    excuse: Excuse | None = None

    @property
    def name(self) -> str:
        return f"{self.test} {self.subtest}".strip()


class Results:
    """Grows with the number of tests and of different errors, not with the size of the file."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.environment = Environment()
        self.outcomes: list[Outcome] = []
        """Only a run record has them."""
        self.statuses: dict[str, Status] = {}
        self.devices: dict[str, str] = {}
        self.unnamed: Counter[str] = Counter()
        """By status, the tests that a log counts without naming them."""
        self.skip_reasons: dict[str, str] = {}
        self.summarized_skips: Counter[str] = Counter()
        """By reason, from the summary of a log, which names no tests."""
        self.passed_on_retry: set[str] = set()
        self.not_run: set[str] = set()
        """Expected failures that pytest did not even start."""
        self.has_test_run = False
        self.findings: list[Finding] = []
        self._run_findings = 0
        self._failures: dict[tuple[object, ...], Failure] = {}
        self._shapes: set[str] = set()
        self._titles: set[str] = set()
        self._file_names: set[str] = set()
        self._stacks: dict[tuple[str, Location | None], str] = {}
        self._causes: dict[Cause, Cause] = {}

    @property
    def failures(self) -> Iterator[Failure]:
        """Every failed test has at least one, even if the file does not say why it failed."""
        yield from self._failures.values()
        explained = {failure.test for failure in self._failures.values() if failure.excuse is None}
        for test, status in self.statuses.items():
            if status in ("failed", "error") and test not in explained:
                yield Failure(test=test, device=self.devices.get(test, ""), cause=cause_from(""))

    @property
    def counts(self) -> Counter[str]:
        return Counter[str](self.statuses.values()) + self.unnamed

    @property
    def names_every_test(self) -> bool:
        has_gap = any(finding.code == INCOMPLETE_RUN for finding in self.findings)
        hides_tests = any(failure.in_collection or not failure.test for failure in self.failures)
        return bool(self.statuses) and not (self.unnamed or has_gap or hides_tests)

    def has_failure_of(self, test: str) -> bool:
        return title_of(test) in self._titles

    def may_have_failed(self, file_name: str) -> bool:
        """Whether a failure is in a file of this name, or does not say where it is."""
        return not self._file_names.isdisjoint((file_name, ""))

    def has_cause(self, cause: Cause) -> bool:
        return cause.shape in self._shapes

    def add_status(self, test: str, status: Status, device: str = "") -> None:
        """A test with several results, from subtests or ranks, keeps the worst."""
        self.has_test_run = True
        earlier = self.statuses.get(test)
        if earlier is None or _PRECEDENCE.index(status) > _PRECEDENCE.index(earlier):
            self.statuses[test] = status
        if device:
            self.devices[test] = device
        self._check_size()

    def add_failure(self, failure: Failure) -> None:
        cause = failure.cause
        if cause.code == UNEXPECTED_PASS:
            self._add_unexpected_pass(failure)
            return
        if cause.only_counts_subtests:
            return
        key = (failure.test, failure.subtest, failure.device, cause.shape, cause.location, cause.ranks)
        if key not in self._failures:
            self._shapes.add(cause.shape)
            self._titles.add(title_of(failure.test))
            self._file_names.add(file_of(failure.test).rpartition("/")[2])
            self._failures[key] = replace(failure, cause=self._shared(cause))
        self._check_size()

    def add_skip(self, test: str, reason: str, device: str = "") -> None:
        self.add_status(test, "skipped", device)
        self.skip_reasons[test] = sys.intern(reason[:MAX_HEADLINE])

    def add_expected_failure(self, test: str, reason: str, subtest: str = "", device: str = "") -> None:
        self.add_status(test, "xfailed", device)
        if _NOT_RUN in reason:
            self.not_run.add(test)
        if excuse := Excuse.in_reason(reason):
            cause = cause_from(reason.partition(f"<{excuse.issue}>: ")[2])
            self.add_failure(Failure(test=test, subtest=subtest, device=device, cause=cause, excuse=excuse))

    def add_gap(self, what: str) -> None:
        self.add_run_finding(INCOMPLETE_RUN, what)

    def add_run_finding(self, code: str, what: str) -> None:
        hint = _RUN_AGAIN if code == INCOMPLETE_RUN else ""
        finding = Finding(code=code, message=f"{self.source}: {what}", hint=hint)
        if finding not in self.findings and self._run_findings < _MAX_RUN_FINDINGS:
            self._run_findings += 1
            self.findings.append(finding)

    def _shared(self, cause: Cause) -> Cause:
        """Thousands of tests often fail alike, and one stack is enough for them all."""
        stack = self._stacks.setdefault((cause.shape, cause.location), cause.stack)
        cause = replace(cause, stack=stack, test="")
        return self._causes.setdefault(cause, cause)

    def _add_unexpected_pass(self, failure: Failure) -> None:
        self.statuses[failure.test] = "xpassed"
        message = failure.cause.headline.partition(": ")[2]
        self.findings.append(Finding(code=UNEXPECTED_PASS, severity="warning", message=message))

    def _check_size(self) -> None:
        if len(self.statuses) > MAX_TESTS or len(self._failures) > MAX_TESTS:
            raise UsageError(f"{self.source} has more than the limit of {MAX_TESTS:,} tests")
