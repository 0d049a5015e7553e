"""One run of pytest or unittest in a log: joins each failure's report, verdict and summary line."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from rankwise.records.run import Status
from rankwise.triage.causes import Cause, Weight, cause_from
from rankwise.triage.names import file_of, function_of, title_of
from rankwise.triage.readers.lines import Line
from rankwise.triage.readers.logs.events import Ended, Heading
from rankwise.triage.readers.printed_findings import is_summary_of_ranks
from rankwise.triage.readers.scanner import Scanner, causes_of
from rankwise.triage.results import Failure, Results

_REPORT_PARTS = ("FAILURES", "ERRORS", "RERUNS")
_QUIET_PARTS = ("PASSES", "XFAILURES", "XPASSES", "warnings summary")
_OTHER_PART = re.compile(r"summary|durations|coverage|^totals$|^rankwise", re.IGNORECASE)
_WORKER_CRASHED = re.compile(r"worker '\w+' crashed while running ['\"](.+)['\"]$")
_BAD: tuple[Status, ...] = ("failed", "error")
_OTHER_RANKS = Cause(
    headline="the log shows only the first line of this failure, and not every rank's error",
    weight=Weight.WRAPPER,
    is_aftermath=True,
)


@dataclass
class _OpenReport:
    heading: Heading
    report: Scanner = field(default_factory=Scanner)
    output: Scanner | None = None
    first_line: str = ""


@dataclass(slots=True)
class _Report:
    heading: Heading
    causes: list[Cause]
    is_of_rerun: bool


class SuiteRun:
    def __init__(self, results: Results, output_of: Callable[[str], Scanner]) -> None:
        """`output_of` gives what a test printed outside its report, as it does under unittest."""
        self.has_started = False
        self._part = ""
        self.collected: int | None = None
        self.running = ""
        self.stop_reason = ""
        """A line ruled with `!`, if nothing of pytest's but the totals came after it."""
        self.lacks_a_cause = False
        """Set by `finish`: a failure is only counted, or shows only a wrapper."""
        self._results = results
        self._output_of = output_of
        self._open: _OpenReport | None = None
        self._reports: list[_Report] = []
        self._statuses: dict[str, Status] = {}
        self._summaries: dict[tuple[str, str], str] = {}
        self._later_summaries: list[tuple[str, str, str]] = []
        """Of a test that has one already, as when its teardown fails too."""
        self._summary_lines = 0
        self._rerun: set[str] = set()

    @property
    def has_failures(self) -> bool:
        return bool(self._reports or self._open or self._summaries)

    @property
    def is_in_report(self) -> bool:
        return self._open is not None

    @property
    def is_inside_error(self) -> bool:
        opened = self._open
        return opened is not None and (opened.output or opened.report).is_inside_error

    def take(self, line: Line) -> bool:
        """Whether the line belongs to the report of a failure."""
        opened = self._open
        if opened is None:
            return self._part in _QUIET_PARTS
        if opened.output is None and (crash := _WORKER_CRASHED.match(line.text)):
            # xdist heads this report with the file only.
            opened.heading, opened.first_line = Heading(crash[1], is_node_id=True), line.text
        elif opened.output is None and not opened.first_line and line.text.strip("-= "):
            opened.first_line = line.text.strip()
        (opened.output or opened.report).feed(line)
        return True

    def enter_part(self, name: str) -> None:
        """Other programs rule off their titles in the same way, so only pytest's own names count."""
        if name in _REPORT_PARTS or name in _QUIET_PARTS or _OTHER_PART.search(name):
            self.close_report()
            self._part, self.stop_reason = name, ""

    def open_report(self, heading: Heading) -> None:
        self.close_report()
        if heading.is_node_id or not self._part or self._part in _REPORT_PARTS:
            self._open = _OpenReport(heading)

    def open_output(self) -> None:
        if self._open and self._open.output is None:
            self._open.output = Scanner()

    def close_report(self) -> None:
        opened, self._open = self._open, None
        if opened is None:
            return
        heading = opened.heading
        if not (self._part or heading.is_node_id or opened.report.errors):
            return  # Some other program's underlined title.
        causes = causes_of(
            opened.report, lambda: opened.output or self._output_of(heading.title), opened.first_line
        )
        self._reports.append(_Report(heading, causes, self._part == "RERUNS"))

    def add_verdict(self, verdict: Ended) -> None:
        test = verdict.test or self.running
        if not test or (self._open and not verdict.in_summary):
            return
        self.running = ""
        self.stop_reason = ""
        self.has_started |= not verdict.in_summary
        if verdict.status is None:
            self._rerun.add(test)
            return
        if self._statuses.get(test) not in _BAD:
            self._statuses[test] = verdict.status
        if verdict.status == "xfailed":
            self._results.add_expected_failure(test, verdict.message, verdict.subtest)
        elif verdict.status == "skipped":
            self._results.add_skip(test, verdict.message)
        elif verdict.status in _BAD:
            self._summary_lines += verdict.in_summary
            if not self._summaries.get((test, verdict.subtest)):
                self._summaries[test, verdict.subtest] = verdict.message
            elif verdict.message:
                self._later_summaries.append((test, verdict.subtest, verdict.message))

    def finish(self, totals: Counter[str] | None, *, is_retry: bool) -> None:
        self.close_report()
        results = self._results
        for test, status in self._statuses.items():
            if status in _BAD:
                results.passed_on_retry.discard(test)
            elif is_retry and status == "passed" and results.statuses.get(test) in _BAD:
                results.passed_on_retry.add(test)
            results.add_status(test, status)
        failures = list(self._failures(ended=totals is not None))
        for failure in failures:
            if failure.test not in self._statuses:
                self._statuses[failure.test] = "failed"
                results.add_status(failure.test, "failed")
            results.add_failure(failure)
            self.lacks_a_cause |= failure.cause.weight is Weight.WRAPPER
        if totals is not None:
            self._compare(totals, len({failure.name for failure in failures}))

    def _compare(self, totals: Counter[str], found: int) -> None:
        self._results.has_test_run = True
        counted, shown = (
            totals["failed"] + totals["error"],
            max(found, len(self._reports), self._summary_lines),
        )
        if counted > shown:
            self.lacks_a_cause = True
            self._results.add_gap(f"the run counts {counted:,} failures, but the log shows {shown:,}")
        named = Counter[str](self._statuses.values())
        for status, count in totals.items():
            if status not in _BAD and count > named[status]:
                self._results.unnamed[status] += count - named[status]

    def _failures(self, *, ended: bool) -> Iterator[Failure]:
        tests_by_title: dict[str, list[str]] = defaultdict(list)
        for test in dict.fromkeys([*(test for test, _ in self._summaries), *self._rerun]):
            tests_by_title[title_of(test)].append(test)
        explained: set[str] = set()
        failed_at_last = {report.heading.title for report in self._reports if not report.is_of_rerun}
        for report in self._reports:
            test = self._name(report, tests_by_title[report.heading.title], explained)
            if ended and report.heading.title not in failed_at_last and self._statuses.get(test) not in _BAD:
                self._results.passed_on_retry.add(test)
            explained.add(test)
            yield from self._from_report(test, report)
        first_summaries = [(*key, message) for key, message in self._summaries.items()]
        for test, subtest, message in first_summaries + self._later_summaries:
            if test not in explained:
                for cause in self._from_summary(test, message):
                    yield Failure(test=test, subtest=subtest, cause=cause, in_collection="::" not in test)
        for test in sorted(self._rerun):
            if self._statuses.get(test) == "passed":
                self._results.passed_on_retry.add(test)
                if test not in explained:
                    yield Failure(test=test, cause=cause_from(""))

    def _from_summary(self, test: str, message: str) -> list[Cause]:
        """The log may start in the middle of a report, and pytest cuts summaries to the terminal's width."""
        output = self._output_of(test)
        if not output.errors and len(self._summaries) == 1:
            output = self._output_of("")
        start = message.removesuffix("...")
        whole = [cause for cause in output.causes() if start and cause.headline.startswith(start)]
        causes = whole or causes_of(Scanner(), lambda: output, message)
        return [*causes, _OTHER_RANKS] if is_summary_of_ranks(message) and not whole else causes

    def _from_report(self, test: str, report: _Report) -> Iterator[Failure]:
        subtest = report.heading.subtest
        for cause in report.causes:
            if cause.weight is Weight.WRAPPER and not cause.message:
                cause = cause_from(self._summaries.get((test, subtest), ""))
            yield Failure(test=test, subtest=subtest, cause=cause, in_collection=report.heading.in_collection)

    def _name(self, report: _Report, candidates: list[str], explained: set[str]) -> str:
        """A title has no file in it, so tests of one name in several files are taken in order."""
        heading = report.heading
        if heading.is_node_id:
            return heading.title
        while len(candidates) > 1 and candidates[0] in explained and not heading.subtest:
            del candidates[0]
        if candidates:
            return candidates[0]
        path, bracket, parameters = heading.title.partition("[")
        name = f"{path.replace('.', '::')}{bracket}{parameters}"
        in_stack = report.causes[0].test
        return f"{file_of(in_stack)}::{name}" if function_of(in_stack) == function_of(name) else name
