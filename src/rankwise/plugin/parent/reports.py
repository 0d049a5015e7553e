"""Merges the ranks' pytest reports into those of one test."""

import re
import sys
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

import msgspec
import pytest

from rankwise.launch.output import Transcript, label
from rankwise.plugin import internals
from rankwise.plugin.details import Details, set_details
from rankwise.plugin.rank.protocol import REPORT, WARNING, WarningFields
from rankwise.plugin.state import wants_outcomes
from rankwise.records.checked import Checked
from rankwise.records.run import Outcome
from rankwise.session.job import Job
from rankwise.session.messages import Failure
from rankwise.session.supervisor.blame import Verdict, judge
from rankwise.session.supervisor.outcomes import to_outcome
from rankwise.session.supervisor.result import RankState, Result
from rankwise.support.text import as_plain_text

Phase = Literal["setup", "call", "teardown"]

# torch logs every error of a collective a second time, which would put the footnotes back in front.
_C10D_DEBUG = re.compile(r"^.*c10d-NullHandler.*\n?", re.MULTILINE)


class RankReport(NamedTuple):
    rank: int
    report: pytest.TestReport
    failure: Failure | None


def local_report(
    item: pytest.Item, when: Phase, action: Callable[[], object] = lambda: None
) -> pytest.TestReport:
    call = pytest.CallInfo.from_call(action, when, reraise=(pytest.exit.Exception, KeyboardInterrupt))
    return pytest.TestReport.from_item_and_call(item, call)  # type: ignore[arg-type]


def replay_warnings(item: pytest.Item, result: Result) -> None:
    """Once each, however many ranks gave them."""
    given = dict.fromkeys(tuple(warning) for state in result.ranks for warning in state.values(WARNING))
    for warning in given:
        replay_warning(item.ihook, item.nodeid, warning)


def replay_warning(hooks: Any, test: str, warning: WarningFields) -> None:
    text, module, name, path, line = warning
    category = getattr(sys.modules.get(module), name, None)
    if not (isinstance(category, type) and issubclass(category, Warning)):
        category, text = Warning, f"{name}: {text}"
    message = warnings.WarningMessage(as_plain_text(text), category, path, line)
    arguments = {"warning_message": message, "nodeid": test, "when": "runtest", "location": None}
    hooks.pytest_warning_recorded.call_historic(kwargs=arguments)


def describe(
    item: pytest.Item,
    report: pytest.TestReport,
    outcome: Outcome,
    notes: Iterable[str],
    checked: Checked | None = None,
) -> None:
    """Put the ranks' outcome into a report."""
    if outcome.status == "failed":
        cause, at = outcome.findings[0], outcome.location
        path, line = (at.path, at.line) if at else internals.item_place(item)
        headline = as_plain_text(cause.message if cause.code == "rank-failed" else cause.headline)
        report.longrepr = internals.failure_text(as_plain_text(outcome.traceback), path, line, headline)
    details = Details(
        device=outcome.device,
        ranks=outcome.ranks,
        message=outcome.message,
        location=outcome.location,
        findings=outcome.findings,
        attachments=outcome.attachments if wants_outcomes(item.config) else (),
        checked=checked,
        notes=tuple(notes),
    )
    set_details(report, details)


class MergedReports:
    def __init__(
        self,
        item: pytest.Item,
        job: Job,
        result: Result,
        verdict: Verdict,
        notes: list[str],
        *,
        with_output: bool,
    ) -> None:
        self._item, self._job, self._result = item, job, result
        self._notes = tuple(notes)
        self._with_output = with_output
        self._verdict = verdict
        received = [self._read(state.rank, data) for state in result.ranks for data in state.values(REPORT)]
        self._subtests = [entry for entry in received if internals.is_subtest(entry.report)]
        self._phases = [entry for entry in received if not internals.is_subtest(entry.report)]

    def all(self) -> list[pytest.TestReport]:
        """Set-up, subtests, call and teardown. Exactly one of the phases holds the test's result."""
        phase, decisive = self._decide()
        outcome = to_outcome(self._item.nodeid, self._job, self._result, self._verdict)
        describe(self._item, decisive, outcome, self._notes, self._verdict.checked)
        setup = decisive if phase == "setup" else self._passed("setup")
        teardown = decisive if phase == "teardown" else self._passed("teardown")
        reports = [setup, *self._merged_subtests(), *([decisive] if phase == "call" else []), teardown]
        others = sum(report.duration for report in (decisive, teardown) if report is not setup)
        setup.duration = max(self._result.duration - others, 0)
        sections = self._sections()
        properties = [(name, value) for entry in self._phases for name, value in entry.report.user_properties]
        for report in (decisive, teardown):
            report.sections = sections
            report.user_properties = [p for i, p in enumerate(properties) if p not in properties[:i]]
        return reports

    def _read(self, rank: int, data: dict[str, Any]) -> RankReport:
        config = self._item.config
        report = config.hook.pytest_report_from_serializable(config=config, data=data["report"])
        internals.restore_report(report, data["report"])
        report.location = self._item.location
        return RankReport(rank, report, msgspec.convert(data["failure"], Failure | None))

    def _passed(self, when: Phase) -> pytest.TestReport:
        """A rank's own report where there is one, since plugins may have added to it."""
        passed = (entry.report for entry in self._phases if entry.report.when == when and entry.report.passed)
        return next(passed, None) or local_report(self._item, when)

    def _decide(self) -> tuple[Phase, pytest.TestReport]:
        if self._verdict.failed:
            report = self._failed_report()
        elif self._verdict.skip is not None:
            skippers = {state.rank for state in self._result.ranks if state.skip == self._verdict.skip}
            report = next(e.report for e in self._phases if e.rank in skippers and e.report.skipped)
        else:
            calls = [entry.report for entry in self._phases if entry.report.when == "call"]
            if not calls and self._item.config.getoption("setuponly", False):
                return "setup", self._passed("setup")
            report = next((report for report in calls if report.failed), calls[0])
        return report.when, report

    def _failed_report(self) -> pytest.TestReport:
        cause = self._verdict.findings[0]
        own = (e.report for e in self._phases if e.rank in cause.ranks and e.failure and e.report.failed)
        report = next(own, None)
        is_exception = report is not None and cause.code == "rank-failed"
        if report is None or not is_exception:
            never_ran = not any(state.started for state in self._result.ranks)
            report = local_report(self._item, "setup" if never_ran else "call")
            report.duration = self._result.duration
            report.start = time.time() - report.duration
        report.outcome = "failed"
        # The ranks have applied xfail marks to their exceptions, but could not to a crash or a finding.
        reason = (
            None if is_exception or report.when != "call" else internals.any_failure_is_expected(self._item)
        )
        if reason is not None:
            report.outcome, report.wasxfail = "skipped", reason
        return report

    def _sections(self) -> list[tuple[str, str]]:
        transcript = self._result.transcript
        # A rank's last report has the logs of all its phases.
        last = {entry.rank: entry.report for entry in self._phases}
        texts = {
            "Captured stdout call": transcript.text("stdout") if self._with_output else "",
            "Captured stderr call": transcript.text("stderr") if self._with_output else "",
            "Captured log call": "".join(
                label(rank, _C10D_DEBUG.sub("", report.caplog)) for rank, report in last.items()
            ),
        }
        return [(title, text) for title, text in texts.items() if text]

    def _merged_subtests(self) -> Iterator[pytest.TestReport]:
        """A subtest is known by its description, and by how many of that description came before it."""
        seen: Counter[tuple[int, str | None]] = Counter()
        alike: defaultdict[tuple[str | None, int], list[RankReport]] = defaultdict(list)
        for entry in self._subtests:
            name = entry.report.head_line
            alike[name, seen[entry.rank, name]].append(entry)
            seen[entry.rank, name] += 1
        for entries in alike.values():
            failed = [e for e in entries if e.report.failed and e.failure and not e.failure.lost_peer]
            if failed:
                yield self._failed_subtest(failed)
            elif not any(entry.report.failed for entry in entries):
                yield next((entry.report for entry in entries if entry.report.skipped), entries[0].report)

    def _failed_subtest(self, failed: list[RankReport]) -> pytest.TestReport:
        states = [RankState(rank) for rank in range(self._job.size)]
        for entry in failed:
            states[entry.rank].failures += filter(None, [entry.failure])
        result = Result(states, Transcript())
        outcome = to_outcome(self._item.nodeid, self._job, result, judge(result))
        describe(self._item, failed[0].report, outcome, self._notes)
        return failed[0].report
