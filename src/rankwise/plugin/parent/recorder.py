"""Turns every test's reports into the run record, the JSON and the closing lines."""

from collections import Counter, defaultdict
from collections.abc import Generator
from pathlib import Path

import pytest
from msgspec.structs import replace

from rankwise.plugin.details import Details, get_details
from rankwise.plugin.internals import is_subtest
from rankwise.plugin.options import read_options
from rankwise.plugin.parent.exit_causes import ExitCauses
from rankwise.plugin.parent.junit import add_to_junit, junit_path
from rankwise.plugin.state import CHECKED, RUN, wants_outcomes
from rankwise.records.checked import Checked
from rankwise.records.finding import Finding, Location
from rankwise.records.group import Difference
from rankwise.records.record_file import RecordWriter
from rankwise.records.run import INCOMPLETE_RUN, Outcome, Run, Status
from rankwise.report.json_output import STANDARD_OUTPUT, write_json
from rankwise.report.words import difference_paragraphs, differences_heading
from rankwise.session.environment import describe_environment
from rankwise.support.files import reserve
from rankwise.support.text import as_plain_text, cut_middle

_MAX_TEXT_CHARACTERS = 200_000

_Turn = tuple[str, object]
"""A test and the xdist worker that runs it. With `--dist each`, every worker runs every test."""


class RunRecorder:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._notes: dict[str, None] = {}
        self._warnings: dict[Finding, list[str]] = defaultdict(list)
        self._unfinished: defaultdict[_Turn, list[pytest.TestReport]] = defaultdict(list)
        self._attempts: Counter[str] = Counter()
        self._exit_causes = ExitCauses(config)
        config.pluginmanager.register(self._exit_causes, "rankwise-ending")
        self._run: Run | None = None
        self._writer: RecordWriter | None = None
        self._json = self._target("rankwise_json")
        if wants_outcomes(config) or len(read_options(config).devices) > 1:
            environment = describe_environment(["pytest", *config.invocation_params.args])
            self._run = config.stash[RUN] = Run(environment=environment)
            if record := self._target("rankwise_record"):
                self._writer = RecordWriter(Path(record), environment)
        if self._json and self._json != STANDARD_OUTPUT:
            reserve(Path(self._json))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if self._run is not None and not report.passed:
            details = get_details(report) or Details()
            self._add(self._outcome(report, "error" if report.failed else "skipped", details))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if details := get_details(report):
            self._notes |= dict.fromkeys(details.notes)
            for finding in details.findings:
                if finding.severity == "warning" and self._warnings[finding][-1:] != [report.nodeid]:
                    self._warnings[finding].append(report.nodeid)
        if self._run is None:
            return
        if is_subtest(report):
            subtest = (report.head_line or "").removeprefix(report.location[2]).strip()
            self._add(self._outcome(report, _status(report), details or Details(), subtest))
            return
        turn = (report.nodeid, getattr(report, "node", None))
        if report.when == "setup" and turn in self._unfinished:
            self._finish(turn)  # A rerun.
        self._unfinished[turn].append(report)
        if report.when not in ("setup", "call"):
            self._finish(turn)

    # Outermost, so that the differences lead.
    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_terminal_summary")
    def pytest_terminal_summary_first(self, terminalreporter: "pytest.TerminalReporter") -> Generator[None]:
        if differences := self._differences():
            terminalreporter.section(differences_heading(differences).lower(), yellow=True)
            for text in difference_paragraphs(differences, everything=self._config.getoption("verbose") > 0):
                terminalreporter.line(as_plain_text(text))
        yield

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        if self._warnings:
            terminalreporter.section("rankwise warnings", yellow=True)
        for finding, tests in self._warnings.items():
            others = f" and {len(tests) - 1} more" if len(tests) > 1 else ""
            terminalreporter.line(as_plain_text(f"{tests[0]}{others}\n{finding}"))
        for note in self._notes:
            terminalreporter.line(f"rankwise: {note}")

    # Innermost, so that this comes after other plugins' hooks and before the terminal's summary.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        yield
        self._take_stock(int(session.exitstatus))

    def close(self, status: int) -> None:
        """Called when pytest has nothing more to do, with the status that it exits with."""
        findings = self._take_stock(status)
        self._complete_junit(findings, status)
        if self._run is None:
            return
        if self._writer is not None:
            self._writer.close(status, findings)
        if self._json:
            self._write_json(self._json, self._run)

    def _differences(self) -> list[Difference]:
        if self._run is None or len({outcome.device for outcome in self._run.outcomes} - {""}) < 2:
            return []
        from rankwise.triage.differences import find_differences
        from rankwise.triage.summary import results_of

        return find_differences([results_of(self._run, "this run")])

    def _take_stock(self, status: int) -> list[Finding]:
        terminal = self._config.pluginmanager.get_plugin("terminalreporter")
        for finding in self._exit_causes.news(status):
            if terminal is not None:
                terminal.write_line(f"\n{as_plain_text(finding.headline)}", red=True)
        for turn, reports in list(self._unfinished.items()):
            if any(report.when == "call" or not report.passed for report in reports):
                self._finish(turn)
        findings = self._exit_causes.findings(status)
        if self._run is not None:
            self._run.exit_status, self._run.findings = status, findings
        return findings

    def _complete_junit(self, findings: list[Finding], status: int) -> None:
        """A stop that the user asked for, as with `-x`, leaves the file's totals as pytest wrote them."""
        path = junit_path(self._config, self._config.getoption("xmlpath", None))
        if not findings or path is None or not path.is_file():
            return
        was_asked_for = status == pytest.ExitCode.OK or self._exit_causes.is_at_failure_limit
        remarks = [finding for finding in findings if was_asked_for and finding.code == INCOMPLETE_RUN]
        errors = [finding for finding in findings if finding not in remarks]
        add_to_junit(path, errors, remarks)

    def _write_json(self, target: str, run: Run) -> None:
        findings: list[Finding] = []
        tests = []
        for outcome in run.outcomes:
            has_failed = outcome.status in ("failed", "error")
            findings += [
                finding for finding in outcome.findings if has_failed or finding.severity == "warning"
            ]
            fields = ("test", "subtest", "status", "device", "message", "findings")
            tests.append({name: getattr(outcome, name) for name in fields})
        checked = self._config.stash.get(CHECKED, Checked()).as_json()
        write_json(
            target,
            [*findings, *run.findings],
            tests=tests,
            exit_status=run.exit_status,
            checked=checked,
            differences=self._differences(),
        )

    def _target(self, option: str) -> str | None:
        given: str | None = self._config.getoption(option)
        return (
            given
            if not given or given == STANDARD_OUTPUT
            else str(self._config.invocation_params.dir / given)
        )

    def _finish(self, turn: _Turn) -> None:
        """Each phase that failed has an outcome of its own, so that one error cannot hide behind another."""
        reports = self._unfinished.pop(turn)
        failed = [report for report in reports if _status(report) in ("failed", "error")]
        telling = [report for report in reports if report.skipped or report.when == "call"]
        decisive = (failed or telling or reports)[0]
        details = next(filter(None, map(get_details, [decisive, *reports])), Details())
        status = _status(decisive) if failed or telling else "skipped"
        output = cut_middle("".join(text for _, text in reports[-1].sections), _MAX_TEXT_CHARACTERS)
        duration = sum(report.duration for report in reports)
        self._add(replace(self._outcome(decisive, status, details), duration=duration, output=output))
        for report in failed[1:]:
            own = get_details(report) or Details(device=details.device)
            self._add(replace(self._outcome(report, _status(report), own), output=output))
        # Plugins that retry give the attempt a word of their own, such as "rerun".
        if any(report.outcome not in ("passed", "failed", "skipped") for report in reports):
            self._attempts[decisive.nodeid] += 1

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
