"""Decides for each failure whether it is new, and keeps the evidence."""

import datetime
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rankwise.records.group import Duplicate, GroupStatus
from rankwise.triage.causes import BROKEN_MACHINE, FROM_THE_SYSTEM, Cause, Weight
from rankwise.triage.labels import device_named_in, device_of_test
from rankwise.triage.ledger.entry import Setting
from rankwise.triage.ledger.file import Ledger
from rankwise.triage.names import NameSet
from rankwise.triage.results import Excuse, Failure, Results


@dataclass(frozen=True, kw_only=True)
class Context:
    """What is known besides the files themselves."""

    ledger: Ledger
    base: Sequence[Results] = ()
    device: str = ""
    """For tests whose file does not say."""
    torch: str = ""
    """Likewise."""
    are_repeats: bool = False
    """The files are runs of one job on one commit, so a test that passes in one of them is flaky."""
    today: datetime.date = field(default_factory=datetime.date.today)

    def setting_of(self, test: str, results: Results, error: str = "") -> Setting:
        device = results.devices.get(test) or device_of_test(test) or self.device or device_named_in(error)
        return Setting(device, results.environment.torch or self.torch, self.today)


class Judged(NamedTuple):
    failure: Failure
    results: Results
    device: str
    status: GroupStatus
    evidence: tuple[str, ...]
    issue: str = ""
    duplicates: tuple[Duplicate, ...] = ()


class Judge:
    def __init__(self, inputs: Sequence[Results], context: Context) -> None:
        self._inputs = inputs
        self._context = context
        self._on_base: dict[tuple[str, str], dict[str, list[tuple[Failure, Results]]]] = defaultdict(dict)
        """By test and shape of the error, and then by subtest."""
        self._first_on_base: dict[str, Failure] = {}
        for results in context.base:
            for failure in results.failures:
                by_subtest = self._on_base[failure.test, failure.cause.shape]
                by_subtest.setdefault(failure.subtest, []).append((failure, results))
                self._first_on_base.setdefault(failure.test, failure)
        self._base_names = NameSet(self._first_on_base)
        self._alike_in_ledger: dict[str, list[str]] = {}

    def judge_all(self) -> Iterator[Judged]:
        for results in self._inputs:
            for failure in results.failures:
                yield self._judge(failure, results)

    def _judge(self, failure: Failure, results: Results) -> Judged:
        cause = failure.cause
        setting = self._context.setting_of(failure.test, results, cause.headline)
        judged = Judged(failure, results, setting.device, "new", ())
        if failure.in_collection:
            return judged._replace(evidence=("an error in collection hides tests, so it is never excused",))
        if excuse := failure.excuse or self._excuse(failure, setting):
            status: GroupStatus = "flaky" if excuse.flaky else "known"
            return judged._replace(status=status, evidence=(f"listed as {status}",), issue=excuse.issue)
        if verdict := self._other_verdict(judged):
            return judged._replace(status=verdict[0], evidence=(verdict[1],))
        return judged._replace(
            evidence=tuple(self._why_new(failure, results)),
            duplicates=tuple(self._duplicates(failure, setting)),
        )

    def _excuse(self, failure: Failure, setting: Setting) -> Excuse | None:
        for entry in self._context.ledger.entries_of(failure.test):
            if entry.matches(failure.cause) and not entry.why_not_in(setting):
                return entry.excuse
        return None

    def _other_verdict(self, judged: Judged) -> tuple[GroupStatus, str] | None:
        failure, cause = judged.failure, judged.failure.cause
        if failure.test in judged.results.passed_on_retry:
            return "flaky", "passed when it was retried"
        if self._context.are_repeats and (other := self._passes_in(failure.test)):
            return "flaky", f"passed in {other}"
        if cause.weight is Weight.INFRASTRUCTURE and (not failure.test or _is_the_machines(cause)):
            return "infrastructure", "the error is the machine's, the network's or the CI service's"
        if source := self._same_on_base(judged):
            return "on-base", f"fails in the same way in {source}"
        return None

    def _same_on_base(self, judged: Judged) -> str:
        """Two errors that are not shown, or of which only the start is, may be different ones."""
        failure, cause = judged.failure, judged.failure.cause
        name = self._base_names.find(failure.test)
        if (
            name is None
            or cause.weight is Weight.WRAPPER
            or (cause.headline.endswith("...") and not cause.location)
        ):
            return ""
        by_subtest = self._on_base.get((name, cause.shape), {})
        subtests = (failure.subtest, "") if failure.subtest else by_subtest
        for subtest in subtests:
            for earlier, results in by_subtest.get(subtest, ()):
                device = self._context.setting_of(earlier.test, results, earlier.cause.headline).device
                is_same_device = device == judged.device or not (device and judged.device)
                if is_same_device and cause.is_like(earlier.cause):
                    return results.source
        return ""

    def _passes_in(self, test: str) -> str:
        return next((other.source for other in self._inputs if other.statuses.get(test) == "passed"), "")

    def _why_new(self, failure: Failure, results: Results) -> Iterator[str]:
        if not self._context.base:
            yield "no known failure covers it"
        elif (name := self._base_names.find(failure.test)) is not None:
            yield f"the base has another failure: {self._first_on_base[name].cause.headline}"
        else:
            yield "no known failure covers it, and the base does not have it"
        if other := self._passes_in(failure.test):
            yield f"passed in {other}; if the files are repeats of one job, --repeats makes that flaky"

    def _duplicates(self, failure: Failure, setting: Setting) -> Iterator[Duplicate]:
        """A generic error is no likeness: it has to be the same test as well."""
        ledger, cause = self._context.ledger, failure.cause
        own = ledger.entries_of(failure.test)
        for entry in own:
            if entry.matches(cause):
                yield Duplicate(entry.issue, f"the same test and error, but {entry.why_not_in(setting)}")
            elif not entry.why_not_in(setting):
                yield Duplicate(entry.issue, f"the same test, but listed for another error: {entry.match}")
        if not own and not cause.is_generic:
            if cause.shape not in self._alike_in_ledger:
                self._alike_in_ledger[cause.shape] = [entry.issue for entry in ledger.entries_like(cause)]
            yield from (
                Duplicate(issue, "the same error in other tests")
                for issue in self._alike_in_ledger[cause.shape]
            )


def _is_the_machines(cause: Cause) -> bool:
    return bool(BROKEN_MACHINE.search(cause.headline) and FROM_THE_SYSTEM.search(cause.headline))
