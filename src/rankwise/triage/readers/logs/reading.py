"""Reads a raw log in one pass: the test runs in it, and the errors outside them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice

import msgspec

from rankwise.records.run import FAILED_OUTSIDE_TESTS
from rankwise.triage.readers import line_errors, scanner
from rankwise.triage.readers.lines import Line, clean, learn_prefixes
from rankwise.triage.readers.logs import endings, events, unread
from rankwise.triage.readers.logs.loose_output import LooseOutput
from rankwise.triage.readers.logs.plain_lines import PlainLines
from rankwise.triage.readers.logs.steps import Steps
from rankwise.triage.readers.logs.suite_run import SuiteRun
from rankwise.triage.readers.prefixes import Prefixes
from rankwise.triage.readers.scanner import Scanner
from rankwise.triage.results import Results

_MAX_LANES = 4096
_MAX_QUOTE = 200
_STRETCH = 1000
"""The lines in which prefixes are looked for at once."""
_ATTENTION = 300
"""How many plain lines in a row may still be part of a report or a message. An open error has no limit."""

_STEP_FAILED = re.compile(
    r"Process completed with exit code [1-9]|The command exited with status -?[1-9]"
    r"|Job failed: exit (?:code|status) [1-9]|^Exited with code exit status [1-9]"
    r"|script returned exit code [1-9]"
)
_RETRY = re.compile(r"retrying \(retries left|Retrying single test|^run-last-failure: rerun previous")
_PLATFORM = re.compile(r"platform (\w+) -- Python ([\w.]+)")
_CI_ERROR = "##[error]"
_OWN_CLUES = ("##[", "started process", "rerun", "platform ")
_CLUES = (*_OWN_CLUES, *line_errors.CLUES, *endings.CLUES, *scanner.CLUES, *unread.CLUES)
"""A line that has one of these words is never passed over. None may have a digit."""

_Lane = tuple[int | None, str]
"""A rank and a task. Under `torchrun -m pytest` or `srun pytest`, each has a run of its own."""
_MAIN_LANE: _Lane = (None, "")


def read_log(lines: Iterable[str], results: Results) -> None:
    log = _Log(results)
    remaining = iter(lines)
    stretch = list(islice(remaining, _STRETCH))
    while stretch:
        following = list(islice(remaining, _STRETCH))
        log.read(stretch, following)
        stretch = following
    log.finish()


class _Log:
    def __init__(self, results: Results) -> None:
        self._results = results
        self._prefixes = Prefixes()
        self._plain_lines = PlainLines(self._is_plain)
        self._attention: int | None = None
        """How many more plain lines must be read in full. None until the first of a row has come."""
        self._events: defaultdict[str, events.EventReader] = defaultdict(events.EventReader)
        """For each task."""
        self._runs: dict[_Lane, SuiteRun] = {}
        self._output = LooseOutput()
        self._steps = Steps(results, self._output)
        self._unread = unread.UnreadResults()
        self._is_retry = False
        self._is_at_limit = False
        self._left_tests_out = False
        """pytest stopped at its limit of failures, and no runner has taken the run up again."""

    def read(self, stretch: Sequence[str], following: Sequence[str]) -> None:
        if learn_prefixes(self._prefixes, stretch, following):
            self._plain_lines.forget()
        for raw in stretch:
            if raw not in self._plain_lines:
                self._attention = None
            elif self._attention == 0 or not self._must_attend():
                self._output.current.pass_over(raw)
                continue
            for line in clean(raw, self._prefixes):
                if line.text:  # Terminals and viewers add empty lines, so none may count.
                    self._feed(line)

    def finish(self) -> None:
        self._end_step(at_end_of_log=True)
        if self._left_tests_out:
            self._results.add_gap("pytest stopped at its limit of failures")
        self._unread.check(self._results)

    def _is_plain(self, raw: str) -> bool:
        """Whether no reader would do more with the line than count it."""
        probe = Scanner()
        for line in clean(raw, self._prefixes):
            lowered = line.text.lower()
            if any(clue in lowered for clue in _CLUES):
                return False
            probe.feed(line)
            if not line.text or events.may_be_event(line.text):
                return False
        return probe.is_idle

    def _must_attend(self) -> bool:
        if self._attention is None:
            is_idle = self._output.current.is_idle and not any(
                run.is_in_report for run in self._runs.values()
            )
            self._attention = 0 if is_idle else _ATTENTION
        else:
            self._attention -= 1
            if self._attention == 0 and self._is_inside_error():
                self._attention = _ATTENTION
        return self._attention > 0

    def _is_inside_error(self) -> bool:
        return self._output.current.is_inside_error or any(run.is_inside_error for run in self._runs.values())

    def _feed(self, line: Line) -> None:
        text = line.text
        task = line.task if len(self._events) < _MAX_LANES else ""
        if text.startswith(_CI_ERROR) or ("xit" in text and _STEP_FAILED.search(text)):
            self._note_job_failed(line)
        elif event := self._events[task].read(text):
            self._apply(event, line)
        else:
            runs = self._runs
            run = runs.get((line.rank, line.task)) or runs.get((None, line.task)) or runs.get(_MAIN_LANE)
            if "Required test coverage" in text and text.startswith("FAIL ") and run is not None:
                self._results.add_run_finding(FAILED_OUTSIDE_TESTS, text[:_MAX_QUOTE])
            elif run is None or not run.take(line):
                self._feed_loose(line, is_in_run=run is not None)

    def _feed_loose(self, line: Line, *, is_in_run: bool) -> None:
        text, output = line.text, self._output
        is_retry = ("etrying" in text or "rerun" in text) and bool(_RETRY.search(text))
        if "Started process 0 " in text:
            output.begin_test("" if output.current.errors else output.test)
        elif is_retry:
            self._is_retry, self._left_tests_out = True, False
            self._steps.aftermath.forgive()
        elif text.startswith("platform ") and (found := _PLATFORM.match(text)):
            environment = self._results.environment
            self._results.environment = msgspec.structs.replace(
                environment, platform=found[1], python=found[2]
            )
        elif text.startswith("INTERNALERROR>"):
            self._results.add_gap("pytest stopped with an internal error")
            output.test, output.current.job_failed = "", True
            line = line._replace(text=text.removeprefix("INTERNALERROR> "))
        self._unread.read(text)
        earlier = output.current.last_error
        stands_alone = output.current.feed(line)
        if is_in_run:
            return
        error = output.current.last_error
        if error is earlier:
            error = None
        else:
            self._steps.note_complaint(text.strip())
        if stands_alone and not is_retry:
            self._steps.aftermath.read(text, error)

    def _lane_of(self, line: Line) -> _Lane:
        lane = (line.rank, line.task)
        return lane if lane in self._runs or len(self._runs) < _MAX_LANES else _MAIN_LANE

    def _run_of(self, line: Line) -> SuiteRun:
        lane = self._lane_of(line)
        if lane not in self._runs:
            self._runs[lane] = SuiteRun(self._results, self._output.of)
        return self._runs[lane]

    def _apply(self, event: events.Event, line: Line) -> None:
        match event:
            case events.Start():
                self._end_run(self._lane_of(line), None)
                self._steps.run_starts(is_alone=not self._runs)
                self._run_of(line).has_started = True
            case events.Totals(counts):
                self._run_of(line)
                self._end_run(self._lane_of(line), counts)
            case events.GaveUp(test):
                self._end_run(self._lane_of(line), None)
                if not self._results.has_failure_of(test):
                    self._results.add_status(test, "failed")
            case events.RunFinding(code, message):
                self._results.add_run_finding(code, message)
            case events.Skipped(count, reason):
                self._results.summarized_skips[reason] += count
            case events.Stopped(reason):
                self._note_stop(reason, line)
            case events.Running() | events.Ended():
                self._apply_progress(event, line)
            case _:
                self._apply_layout(event, self._run_of(line))

    def _note_stop(self, reason: str, line: Line) -> None:
        """Other programs rule off their warnings in the same way, but not where pytest sums up."""
        run = self._runs.get(self._lane_of(line))
        if "stopping after" in reason:
            self._is_at_limit = True
        elif "during collection" in reason:
            return
        elif re.search(r"Interrupt|Exit", reason):
            self._results.add_gap(f"pytest was interrupted ({reason[:_MAX_QUOTE]})")
        elif run is not None:
            run.stop_reason = reason[:_MAX_QUOTE]

    def _apply_layout(self, event: events.Event, run: SuiteRun) -> None:
        match event:
            case events.Collected(number):
                run.collected = number
            case events.Heading():
                run.open_report(event)
            case events.Captured():
                run.open_output()
            case events.Part(name):
                run.enter_part(name)

    def _apply_progress(self, event: events.Running | events.Ended, line: Line) -> None:
        run = self._run_of(line)
        if isinstance(event, events.Ended):
            run.add_verdict(event)
        elif not run.take(line):
            run.has_started, run.running, run.stop_reason = True, event.test, ""
            if event.test:
                self._output.begin_test(event.test)
            self._output.current.feed_text(event.rest)

    def _end_run(self, lane: _Lane, totals: Counter[str] | None) -> None:
        run = self._runs.pop(lane, None)
        if run is None:
            return
        run.finish(totals, is_retry=self._is_retry)
        self._steps.has_failed_tests |= run.has_failures
        if totals is not None:
            has_run_all = run.collected is not None and totals.total() >= run.collected
            self._left_tests_out |= self._is_at_limit and not has_run_all
            self._is_retry = self._is_at_limit = False
            self._steps.aftermath.run_ended(has_failures=run.has_failures, has_tests=totals.total() > 0)
            self._output.forget(keep_unnamed=run.lacks_a_cause or self._output.current.job_failed)
            if run.stop_reason:
                self._results.add_gap(f"pytest was stopped ({run.stop_reason})")
        elif run.has_started or run.has_failures:
            during = f" during {run.running}" if run.running else ""
            self._results.add_gap(f"the log ends{during}, before the test run does")

    def _note_job_failed(self, line: Line) -> None:
        words = line.text.removeprefix(_CI_ERROR)
        for run in self._runs.values():
            run.close_report()
        self._output.current.feed(line._replace(text=words))
        if words.strip():
            self._output.current.note_job_failed(words.strip())
            self._steps.note_complaint(words.strip())
            self._steps.aftermath.read(words, None)
        if _STEP_FAILED.search(words):
            self._end_step(at_end_of_log=False)

    def _end_step(self, *, at_end_of_log: bool) -> None:
        for lane in list(self._runs):
            self._end_run(lane, None)
        self._steps.end(at_end_of_log=at_end_of_log)
