"""Decides for each step of a job whether it failed outside its tests, and why."""

import re

from rankwise.triage.causes import NETWORK, Cause, Weight, cause_from
from rankwise.triage.readers.logs.aftermath import Aftermath
from rankwise.triage.readers.logs.loose_output import LooseOutput
from rankwise.triage.results import Failure, Results

_MAX_JOB_FAILURES = 100
_MAX_QUOTE = 200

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


class Steps:
    """A step ends where the CI service says that it failed, or with the log."""

    def __init__(self, results: Results, output: LooseOutput) -> None:
        self.aftermath = Aftermath()
        self.has_failed_tests = False
        self._results = results
        self._output = output
        self._complaint = ""
        """The step's last line that says, outside any test run, that something failed."""
        self._stop = ""
        """Its first line about a failure that failed tests do not account for."""
        self._job_failures = 0
        self._has_cause = False
        """The job has failed since its tests last ran, so later steps may fail for that reason."""

    def note_complaint(self, words: str) -> None:
        found = _FILE_FAILED.match(words)
        if _JOB_STOPPED.search(words) or (found and not self._results.may_have_failed(f"{found[1]}.py")):
            self._stop = self._stop or words
        elif _COMMAND_FAILED.search(words):
            self._complaint = words

    def run_starts(self, *, is_alone: bool) -> None:
        if is_alone:
            self._report_loose_errors(must_explain=False)
        self._has_cause = False
        self.aftermath.run_started()

    def end(self, *, at_end_of_log: bool) -> None:
        output = self._output.current
        stop = self._stop or self.aftermath.trouble
        if not stop and self._results.has_test_run and output.has_unfinished_traceback:
            stop = "a traceback whose error cannot be read"
        if self.has_failed_tests:
            self._check_that_tests_explain_it(stop)
            self._report_loose_errors(must_explain=False)
        else:
            complaint = stop or self._complaint or (self._last_words() if at_end_of_log else "")
            has_failed = output.job_failed or (at_end_of_log and not self._results.counts)
            self._report_loose_errors(must_explain=has_failed or bool(complaint))
            if complaint and not self._has_cause:
                self._add_job_failure("", cause_from(complaint))
        self.aftermath.forgive()
        self.has_failed_tests, self._stop, self._complaint = False, "", ""

    def _last_words(self) -> str:
        """An exception after the last run counts even without its traceback."""
        for cause in self._output.current.causes():
            if cause.weight is Weight.MENTION:
                return cause.headline
        return ""

    def _check_that_tests_explain_it(self, stop: str) -> None:
        """The failed tests may all be known, and must not cover for what went wrong after them."""
        for cause in self._output.current.causes():
            if cause.weight is Weight.TIMEOUT and not self._results.has_cause(cause):
                stop = stop or cause.headline
        if stop:
            self._results.add_gap(f"the job also failed outside its tests: {stop[:_MAX_QUOTE]}")

    def _report_loose_errors(self, *, must_explain: bool) -> None:
        """Errors outside any finished test run. Light ones count only if nothing else explains a failure."""
        found = self._output.causes(judged=self._results.statuses)
        if self.aftermath.was_killed:  # No server that is down does that.
            found = [(test, cause) for test, cause in found if not _is_of_the_network(cause)]
        chosen = [(test, cause) for test, cause in found if self._stands_alone(cause)]
        if found and not chosen and must_explain and not self._has_cause:
            chosen = [max(found, key=lambda pair: pair[1].weight)]
        for test, cause in chosen:
            self._add_job_failure(test or cause.test, cause)
        self._output.forget(keep_unnamed=False)

    def _stands_alone(self, cause: Cause) -> bool:
        if cause.weight in (Weight.ERROR, Weight.CRASH, Weight.ABORT):
            return True
        return bool(cause.stack) and not self.has_failed_tests

    def _add_job_failure(self, test: str, cause: Cause) -> None:
        if self.has_failed_tests and self._results.has_cause(cause):
            return
        self._job_failures += 1
        self._has_cause = True
        if test:
            self._results.add_status(test, "failed")
        if test or self._job_failures <= _MAX_JOB_FAILURES:
            self._results.add_failure(Failure(test=test, cause=cause))


def _is_of_the_network(cause: Cause) -> bool:
    return cause.weight is Weight.INFRASTRUCTURE and bool(NETWORK.search(cause.headline))
