"""Accounts for what a log says after a test run. Trouble that failed tests do not explain is the job's."""

import re

from rankwise.triage.causes import MAX_HEADLINE, Weight
from rankwise.triage.readers.logs import endings
from rankwise.triage.readers.tracebacks import Error

_STATUSES_OF_FAILED_TESTS = (1, 2)
"""pytest's, and that of `make` around it."""
_STATUSES_OF_A_KILL = (124, *range(129, 160))
_NO_TESTS = 5
_PASSES_IT_ON = re.compile(r"test|commands? failed|^srun: ", re.IGNORECASE)
_ONLY_FAILED = re.compile(
    r"(?:job (?:has )?failed|non-?zero exit[ \w]*|^finished: failure)\W*$", re.IGNORECASE
)
"""Unlike `Job failed: execution took too long`."""
_WARNING = re.compile(r"\w+Warning: ")
_SCRIPT = re.compile(r"\s*(?:\++ |\$ |echo |printf |# )")


class Aftermath:
    def __init__(self) -> None:
        self.was_killed = False
        self._death = ""
        self._error = ""
        self._has_run = False
        self._have_tests_failed = False
        self._had_no_tests = False
        self._is_in_script = False

    @property
    def trouble(self) -> str:
        return self._death or self._error

    def run_started(self) -> None:
        """The job went on, so an error line was not its end. A process that died has still died."""
        self._has_run = True
        self._error = ""

    def run_ended(self, *, has_failures: bool, has_tests: bool) -> None:
        self._has_run = True
        self._have_tests_failed |= has_failures
        self._had_no_tests = not has_tests

    def forgive(self) -> None:
        self._death = self._error = ""
        self.was_killed = False

    def read(self, text: str, error: Error | None) -> None:
        """`error` is what the line was taken for, if anything."""
        if text.startswith(("##[group]Run ", "##[endgroup]")):
            self._is_in_script = text.startswith("##[group]")
        if self._is_in_script or _SCRIPT.match(text):
            return
        words = text.strip()[:MAX_HEADLINE]
        if error is None and not endings.has_clue(words):
            return
        status = endings.exit_status_in(words)
        if endings.tells_of_success(words):
            self.forgive()
        elif status is not None and (status < 0 or status in _STATUSES_OF_A_KILL):
            self._death, self.was_killed = self._death or words, True
        elif self._has_run:  # Before that, commands may fail and be tried again.
            self._read_after_tests(words, status, error)

    def _read_after_tests(self, words: str, status: int | None, error: Error | None) -> None:
        if status is not None:
            if not self._is_expected(status):
                self._death = self._death or words
        elif _ONLY_FAILED.search(words):
            if not self._have_tests_failed:
                self._death = self._death or words
        elif endings.tells_of_a_death(words) and not _WARNING.search(words):
            self._death = self._death or words
            self.was_killed |= error is None or error.weight is not Weight.INFRASTRUCTURE
        elif error is not None and not self._follows_from_tests(error, words):
            self._error = self._error or words

    def _is_expected(self, status: int) -> bool:
        if status in _STATUSES_OF_FAILED_TESTS:
            return self._have_tests_failed
        return status == 0 or (status == _NO_TESTS and self._had_no_tests)

    def _follows_from_tests(self, error: Error, words: str) -> bool:
        """A heavy error needs no help here: it is a failure of the job wherever it stands."""
        if error.weight in (Weight.ERROR, Weight.CRASH, Weight.ABORT):
            return True
        if not self._have_tests_failed:
            return False
        return error.is_wrapper or (error.weight is Weight.HINT and bool(_PASSES_IT_ON.search(words)))
