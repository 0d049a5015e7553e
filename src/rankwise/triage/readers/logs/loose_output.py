"""What a log has outside the reports of failures, kept by the test that printed it."""

from collections.abc import Container

from rankwise.triage.causes import Cause
from rankwise.triage.names import file_of, function_of, title_of
from rankwise.triage.readers.scanner import Scanner

_MAX_KEPT = 1000


class LooseOutput:
    def __init__(self) -> None:
        self.current = Scanner()
        """Since the last test began."""
        self.test = ""
        self._kept: dict[str, tuple[str, Scanner]] = {}
        """By title or function, the test and its output, if there were errors in it."""
        self._takers: dict[str, str] = {}
        """By function, the title of the test that its output was given to."""

    def begin_test(self, test: str) -> None:
        """Set aside what was printed so far, under the name of the test that printed it."""
        if self.current.errors and len(self._kept) < _MAX_KEPT:
            name = self.test or next((cause.test for cause in self.current.causes()), "")
            if not name and "" in self._kept:
                self._kept[str(len(self._kept))] = self._kept[""]
            self._kept[title_of(self.test) or function_of(name)] = (self.test, self.current)
        self.current, self.test = Scanner(), test

    def of(self, test: str) -> Scanner:
        """The empty name is for output that names no test. No test gets what another has printed."""
        if self.current.errors:
            self.begin_test("")
        owner, output = self._kept.get(title_of(test), ("", None))
        if output is not None and (not test or (owner and file_of(test) in ("", file_of(owner)))):
            return output
        # A stack names only the function, which tests with other parameters or in other classes share.
        function = function_of(test).rpartition(".")[2]
        owner, output = self._kept.get(function, ("", None))
        if output is None or owner or self._takers.setdefault(function, title_of(test)) != title_of(test):
            return Scanner()
        return output

    def causes(self, judged: Container[str]) -> list[tuple[str, Cause]]:
        """Each with the test that printed it. What the `judged` tests printed is theirs, and is left out."""
        outputs = [(test, output) for test, output in self._kept.values() if test not in judged]
        outputs.append(("" if self.test in judged else self.test, self.current))
        return [(test, cause) for test, output in outputs for cause in output.causes()]

    def forget(self, *, keep_unnamed: bool) -> None:
        """What a finished run's tests printed is no failure, unless it may be the cause that one lacks."""
        self.begin_test("")
        self._takers.clear()
        self._kept = {key: kept for key, kept in self._kept.items() if keep_unnamed and not kept[0]}
