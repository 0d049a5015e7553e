"""Reads a raw log in one pass: the test runs in it, and the errors outside them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice

import msgspec

from rankwise.records.run import FAILED_OUTSIDE_TESTS
from rankwise.support.errors import UsageError
from rankwise.triage.causes import Cause, Weight, cause_from
from rankwise.triage.names import file_of, function_of, title_of
from rankwise.triage.readers import line_errors, scanner
from rankwise.triage.readers.lines import Line, clean, learn_prefixes
from rankwise.triage.readers.logs import endings, events
from rankwise.triage.readers.logs.aftermath import Aftermath
from rankwise.triage.readers.logs.plain_lines import PlainLines
from rankwise.triage.readers.logs.suite_run import SuiteRun
from rankwise.triage.readers.prefixes import Prefixes
from rankwise.triage.readers.scanner import Scanner
from rankwise.triage.results import Failure, Results

_MAX_KEPT_OUTPUTS = 1000
_MAX_JOB_FAILURES = 100
_MAX_LANES = 4096
_MAX_QUOTE = 200

_STEP_FAILED = re.compile(
    r"Process completed with exit code [1-9]|The command exited with status -?[1-9]"
    r"|Job failed: exit (?:code|status) [1-9]|^Exited with code exit status [1-9]"
    r"|script returned exit code [1-9]"
)
_JOB_STOPPED = re.compile(
    r"^Command took >|has timed out after|exceeded the maximum execution time|DUE TO TIME LIMIT"
    r"|The operation was canceled|(?:with exit code|exited with status) (?:124|13[0-9]|143)\b"
    r"|^\[  FAILED  \] |^The following tests FAILED|^FAIL Required test coverage"
    r"|^ERROR: (?:file or directory not found|not found|usage):"
)
_COMMAND_FAILED = re.compile(
    r"^\S+ \d+/\d+ failed!|^g?make(?:\[\d+\])?: \*\*\* |^ninja: build stopped|^srun: error: "
    r"|failed \(exitcode: |Watchdog caught collective"
)
_FILE_FAILED = re.compile(r"(?:\S*/)?(\S+) \d+/\d+ failed!")
_RETRY = re.compile(r"retrying \(retries left|Retrying single test|^run-last-failure: rerun previous")
_PLATFORM = re.compile(r"platform (\w+) -- Python ([\w.]+)")
_CI_ERROR = "##[error]"


_STRETCH = 1000
"""The lines in which prefixes are looked for at once."""
_ATTENTION = 300
"""How many plain lines in a row may still be part of a report or an error."""
_CLUES = (
    *line_errors.CLUES, *endings.CLUES, *scanner.CLUES,
    "##[", "process 0", "rerun", "platform ", "session starts", "<testsuite", '"type"',
)  # fmt: skip
_RESULTS_CLUE = re.compile(r" failed| error|FAILED|===|<test|\{")
_RESULTS = re.compile(
    r"\b[1-9]\d* (?:failed|errors?)\b[\w ,]* in \d+\.\d+s|\bFAILED (?P<test>[^\s:]+\.py::\w+)"
    r"|=== test session starts ===|\bFAILED \((?:failures|errors)=|^(?:<\?xml[^>]*>)?<testsuite"
    r'|^\{"type": ?"run"'
)
"""Of a test run. Where no reader has understood such a line, a failure may be behind it."""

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
        self._loose = Scanner()
        """Output outside any report, since the last test began."""
        self._loose_test = ""
        self._outputs: dict[str, tuple[str, Scanner]] = {}
        """By title or function, the test and its earlier loose output, if there were errors in it."""
        self._takers: dict[str, str] = {}
        """By function, the title of the test that its output was given to."""
        self._aftermath = Aftermath()
        self._unread: dict[str, str] = {}
        """Lines with results that were not understood, by the test that they name."""
        self._step_has_failed_tests = False
        self._complaint = ""
        """The step's last line that says, outside any test run, that something failed."""
        self._stop = ""
        """Its first line about a failure that failed tests do not account for."""
        self._job_failures = 0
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
                self._loose.pass_over(raw)
                continue
            for line in clean(raw, self._prefixes):
                if line.text:  # Terminals and viewers add empty lines, so none may count.
                    self._feed(line)

    def finish(self) -> None:
        self._end_step(at_end_of_log=True)
        if self._left_tests_out:
            self._results.add_gap("pytest stopped at its limit of failures")
        self._check_unread()

    def _is_plain(self, raw: str) -> bool:
        """Whether no reader would do more with the line than count it."""
        lowered = raw.replace("\0", "").lower()
        if any(clue in lowered for clue in _CLUES):
            return False
        probe = Scanner()
        for line in clean(raw, self._prefixes):
            probe.feed(line)
            if not line.text or events.may_be_event(line.text):
                return False
        return probe.is_idle

    def _must_attend(self) -> bool:
        if self._attention is None:
            is_idle = self._loose.is_idle and not any(run.is_in_report for run in self._runs.values())
            self._attention = 0 if is_idle else _ATTENTION
        else:
            self._attention -= 1
        return self._attention > 0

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

    def _check_unread(self) -> None:
        for test, text in self._unread.items():
            if test and self._results.has_failure_of(test):
                continue
            what = f"has test results in a form that cannot be read: {text}"
            if not any(self._results.failures):
                raise UsageError(f"{self._results.source} {what}")
            self._results.add_gap(f"the log {what}")

    def _feed_loose(self, line: Line, *, is_in_run: bool) -> None:
        text = line.text
        is_retry = ("etrying" in text or "rerun" in text) and bool(_RETRY.search(text))
        if "Started process 0 " in text:
            self._begin_test(self._loose_test if not self._loose.errors else "")
        elif is_retry:
            self._is_retry, self._left_tests_out = True, False
            self._aftermath.forgive()
        elif text.startswith("platform ") and (found := _PLATFORM.match(text)):
            environment = self._results.environment
            self._results.environment = msgspec.structs.replace(
                environment, platform=found[1], python=found[2]
            )
        elif text.startswith("INTERNALERROR>"):
            self._results.add_gap("pytest stopped with an internal error")
            self._loose_test, self._loose.job_failed = "", True
            line = line._replace(text=text.removeprefix("INTERNALERROR> "))
        if _RESULTS_CLUE.search(text) and (found := _RESULTS.search(text)):
            self._note_unread(found["test"] or "", text)
        errors = self._loose.errors
        last = errors[-1] if errors else None
        stands_alone = self._loose.feed(line)
        if is_in_run:
            return
        errors = self._loose.errors
        error = errors[-1] if errors and errors[-1] is not last else None
        if error is not None:
            self._note_complaint(text.strip())
        if stands_alone and not is_retry:
            self._aftermath.read(text, error)

    def _note_unread(self, test: str, text: str) -> None:
        if len(self._unread) < _MAX_JOB_FAILURES:
            self._unread.setdefault(test, text.strip()[:_MAX_QUOTE])

    def _note_complaint(self, words: str) -> None:
        found = _FILE_FAILED.match(words)
        if _JOB_STOPPED.search(words) or (found and not self._results.may_have_failed(f"{found[1]}.py")):
            self._stop = self._stop or words
        elif _COMMAND_FAILED.search(words):
            self._complaint = words

    def _lane_of(self, line: Line) -> _Lane:
        lane = (line.rank, line.task)
        return lane if lane in self._runs or len(self._runs) < _MAX_LANES else _MAIN_LANE

    def _run_of(self, line: Line) -> SuiteRun:
        lane = self._lane_of(line)
        if lane not in self._runs:
            self._runs[lane] = SuiteRun(self._results, self._output_of)
        return self._runs[lane]

    def _apply(self, event: events.Event, line: Line) -> None:
        match event:
            case events.Start():
                self._end_run(self._lane_of(line), None)
                if not self._runs:
                    self._report_loose_errors(must_explain=False)
                self._aftermath.run_started()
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
                self._begin_test(event.test)
            self._loose.feed_text(event.rest)

    def _begin_test(self, test: str) -> None:
        """Set aside what was printed so far, under the name of the test that printed it."""
        if self._loose.errors and len(self._outputs) < _MAX_KEPT_OUTPUTS:
            name = self._loose_test or next((cause.test for cause in self._loose.causes()), "")
            if (earlier := self._outputs.get(function_of(name))) and not name:
                self._outputs[str(len(self._outputs))] = earlier
            self._outputs[title_of(self._loose_test) or function_of(name)] = (self._loose_test, self._loose)
        self._loose, self._loose_test = Scanner(), test

    def _output_of(self, test: str) -> Scanner:
        """The empty name is for output that names no test. No test gets what another has printed."""
        if self._loose.errors:
            self._begin_test("")
        owner, output = self._outputs.get(title_of(test), ("", None))
        if output is not None and (not test or (owner and file_of(test) in ("", file_of(owner)))):
            return output
        # A stack names only the function, which tests with other parameters or in other classes share.
        function = function_of(test).rpartition(".")[2]
        owner, output = self._outputs.get(function, ("", None))
        if output is None or owner or self._takers.setdefault(function, title_of(test)) != title_of(test):
            return Scanner()
        return output

    def _end_run(self, lane: _Lane, totals: Counter[str] | None) -> None:
        run = self._runs.pop(lane, None)
        if run is None:
            return
        run.finish(totals, is_retry=self._is_retry)
        self._step_has_failed_tests |= run.has_failures
        if totals is not None:
            has_run_all = run.collected is not None and totals.total() >= run.collected
            self._left_tests_out |= self._is_at_limit and not has_run_all
            self._is_retry = self._is_at_limit = False
            self._aftermath.run_ended(has_failures=run.has_failures, has_tests=totals.total() > 0)
            self._forget_output(keep_unnamed=run.lacks_a_cause or self._loose.job_failed)
            if run.stop_reason:
                self._results.add_gap(f"pytest was stopped ({run.stop_reason})")
        elif run.has_started or run.has_failures:
            during = f" during {run.running}" if run.running else ""
            self._results.add_gap(f"the log ends{during}, before the test run does")

    def _forget_output(self, *, keep_unnamed: bool) -> None:
        """What a finished run's tests printed is no failure, unless it may be the cause that one lacks."""
        self._begin_test("")
        self._takers.clear()
        self._outputs = {key: kept for key, kept in self._outputs.items() if keep_unnamed and not kept[0]}

    def _note_job_failed(self, line: Line) -> None:
        words = line.text.removeprefix(_CI_ERROR)
        for run in self._runs.values():
            run.close_report()
        self._loose.feed(line._replace(text=words))
        if words.strip():
            self._loose.note_job_failed(words.strip())
            self._note_complaint(words.strip())
            self._aftermath.read(words, None)
        if _STEP_FAILED.search(words):
            self._end_step(at_end_of_log=False)

    def _end_step(self, *, at_end_of_log: bool) -> None:
        for lane in list(self._runs):
            self._end_run(lane, None)
        self._stop = self._stop or self._aftermath.trouble
        if self._results.has_test_run and self._loose.has_unfinished_traceback:
            self._stop = self._stop or "a traceback whose error cannot be read"
        self._aftermath.forgive()
        has_failed = self._loose.job_failed or (at_end_of_log and not self._results.counts)
        complaint = self._stop or self._complaint or (self._last_words() if at_end_of_log else "")
        if self._step_has_failed_tests:
            self._check_that_tests_explain_it()
        must_explain = (has_failed or bool(complaint)) and not self._step_has_failed_tests
        self._report_loose_errors(must_explain=must_explain)
        if must_explain and complaint and not self._job_failures:
            self._add_job_failure("", cause_from(complaint))
        self._step_has_failed_tests, self._stop, self._complaint = False, "", ""

    def _last_words(self) -> str:
        """An exception after the last run counts even without its traceback."""
        return next((cause.headline for cause in self._loose.causes() if cause.weight is Weight.MENTION), "")

    def _check_that_tests_explain_it(self) -> None:
        """The failed tests may all be known, and must not cover for what went wrong after them."""
        waits = (cause for cause in self._loose.causes() if cause.weight is Weight.TIMEOUT)
        words = self._stop or next((one.headline for one in waits if not self._results.has_cause(one)), "")
        if words:
            self._results.add_gap(f"the job also failed outside its tests: {words[:200]}")

    def _report_loose_errors(self, *, must_explain: bool) -> None:
        """Errors outside any finished test run. Light ones count only if nothing else explains a failure."""
        judged = self._results.statuses
        scanners = [(test, output) for test, output in self._outputs.values() if test not in judged]
        scanners.append(("" if self._loose_test in judged else self._loose_test, self._loose))
        found = [(test, cause) for test, output in scanners for cause in output.causes()]
        chosen = [(test, cause) for test, cause in found if self._stands_alone(cause)]
        if found and not chosen and must_explain and not self._job_failures:
            chosen = [max(found, key=lambda pair: pair[1].weight)]
        for test, cause in chosen:
            self._add_job_failure(test or cause.test, cause)
        self._forget_output(keep_unnamed=False)

    def _stands_alone(self, cause: Cause) -> bool:
        if cause.weight in (Weight.ERROR, Weight.CRASH, Weight.ABORT):
            return True
        return bool(cause.stack) and not self._step_has_failed_tests

    def _add_job_failure(self, test: str, cause: Cause) -> None:
        if self._step_has_failed_tests and self._results.has_cause(cause):
            return
        self._job_failures += 1
        if test:
            self._results.add_status(test, "failed")
        if test or self._job_failures <= _MAX_JOB_FAILURES:
            self._results.add_failure(Failure(test=test, cause=cause))
