"""Turns every test's reports into the run record, the JSON and the closing lines."""

from collections import Counter, defaultdict
from pathlib import Path

import pytest
from msgspec.structs import replace

from rankwise.plugin.details import Details, get_details
from rankwise.plugin.state import RUN, wants_outcomes
from rankwise.records.finding import Finding, Location
from rankwise.records.record_file import RecordWriter
from rankwise.records.run import Outcome, Run, Status
from rankwise.report.json_output import STANDARD_OUTPUT, write_json
from rankwise.session.environment import describe_environment
from rankwise.support.files import reserve
from rankwise.support.text import as_plain_text, cut_middle

_MAX_TEXT_CHARACTERS = 200_000


class RunRecorder:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._notes: dict[str, None] = {}
        self._warnings: dict[Finding, list[str]] = defaultdict(list)
        self._unfinished: defaultdict[str, list[pytest.TestReport]] = defaultdict(list)
        self._attempts: Counter[str] = Counter()
        self._run: Run | None = None
        self._writer: RecordWriter | None = None
        self._json = self._target("rankwise_json")
        if wants_outcomes(config):
            environment = describe_environment(["pytest", *config.invocation_params.args])
            self._run = config.stash[RUN] = Run(environment=environment)
            if record := self._target("rankwise_record"):
                self._writer = RecordWriter(Path(record), environment)
        if self._json and self._json != STANDARD_OUTPUT:
            reserve(Path(self._json))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if self._run is not None and not report.passed:
            self._add(self._outcome(report, "error" if report.failed else "skipped", Details()))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if details := get_details(report):
            self._notes |= dict.fromkeys(details.notes)
            for finding in details.findings:
                if finding.severity == "warning":
                    self._warnings[finding].append(report.nodeid)
        if self._run is None:
            return
        if isinstance(report, pytest.SubtestReport):
            subtest = report.head_line.removeprefix(report.location[2]).strip()
            self._add(self._outcome(report, _status(report), details or Details(), subtest))
            return
        if report.when == "setup" and report.nodeid in self._unfinished:
            self._finish(report.nodeid)  # A rerun.
        self._unfinished[report.nodeid].append(report)
        if report.when not in ("setup", "call"):
            self._finish(report.nodeid)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._warnings:
            terminalreporter.section("rankwise warnings", yellow=True)
        for finding, tests in self._warnings.items():
            others = f" and {len(tests) - 1} more" if len(tests) > 1 else ""
            terminalreporter.line(as_plain_text(f"{tests[0]}{others}\n{finding}"))
        for note in self._notes:
            terminalreporter.line(f"rankwise: {note}")

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._run is None:
            return
        for test, reports in list(self._unfinished.items()):
            if any(report.when == "call" or not report.passed for report in reports):
                self._finish(test)
        self._run.exit_status = int(session.exitstatus)
        if self._writer is not None:
            self._writer.close(self._run.exit_status)

    def pytest_unconfigure(self) -> None:
        if self._run is None or not self._json:
            return
        findings, tests = [], []
        for outcome in self._run.outcomes:
            has_failed = outcome.status in ("failed", "error")
            findings += [
                finding for finding in outcome.findings if has_failed or finding.severity == "warning"
            ]
            fields = ("test", "subtest", "status", "device", "message", "findings")
            tests.append({name: getattr(outcome, name) for name in fields})
        write_json(self._json, findings, tests=tests, exit_status=self._run.exit_status)

    def _target(self, option: str) -> str | None:
        given: str | None = self._config.getoption(option)
        return (
            given
            if not given or given == STANDARD_OUTPUT
            else str(self._config.invocation_params.dir / given)
        )

    def _finish(self, test: str) -> None:
        reports = self._unfinished.pop(test)
        failed = [report for report in reports if _status(report) in ("failed", "error")]
        telling = [report for report in reports if report.skipped or report.when == "call"]
        decisive = (failed or telling or reports)[0]
        details = next(filter(None, map(get_details, [decisive, *reports])), Details())
        ran = bool(failed or telling)
        outcome = self._outcome(decisive, _status(decisive) if ran else "skipped", details)
        output = "".join(text for _, text in reports[-1].sections)
        self._add(
            replace(
                outcome,
                duration=sum(report.duration for report in reports),
                output=cut_middle(output, _MAX_TEXT_CHARACTERS),
            )
        )
        self._attempts[test] += 1

    def _outcome(
        self,
        report: pytest.TestReport | pytest.CollectReport,
        status: Status,
        details: Details,
        subtest: str = "",
    ) -> Outcome:
        crash = getattr(report.longrepr, "reprcrash", None)
        return Outcome(
            test=report.nodeid,
            subtest=subtest,
            attempt=self._attempts[report.nodeid],
            status=status,
            device=details.device,
            ranks=details.ranks,
            message=cut_middle(details.message or _message(report), _MAX_TEXT_CHARACTERS),
            location=details.location or (Location(str(crash.path), crash.lineno) if crash else None),
            traceback="" if status == "skipped" else cut_middle(report.longreprtext, _MAX_TEXT_CHARACTERS),
            findings=details.findings,
            attachments=details.attachments,
        )

    def _add(self, outcome: Outcome) -> None:
        assert self._run is not None
        self._run.outcomes.append(outcome)
        if self._writer is not None:
            self._writer.add(outcome)


def _status(report: pytest.TestReport) -> Status:
    if not report.passed and not report.skipped:
        return "error" if report.when in ("setup", "teardown") else "failed"
    if hasattr(report, "wasxfail"):
        return "xpassed" if report.passed else "xfailed"
    return "passed" if report.passed else "skipped"


def _message(report: pytest.TestReport | pytest.CollectReport) -> str:
    if crash := getattr(report.longrepr, "reprcrash", None):
        return str(crash.message)
    if isinstance(report.longrepr, tuple | list):
        return report.longrepr[2].removeprefix("Skipped: ")
    lines = report.longreprtext.strip().splitlines()
    errors = [line[1:].strip() for line in lines if line.startswith("E ")]
    return (errors or lines or [""])[-1]
