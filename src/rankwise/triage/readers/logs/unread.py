"""Notices test results in lines that no reader has understood, since a failure may be behind them."""

import re

from rankwise.support.errors import UsageError
from rankwise.triage.names import function_of
from rankwise.triage.results import Results

CLUES = ("session starts", "<testsuite", '"type"')
_MAX_LINES = 100
_MAX_QUOTE = 200

_QUICK_CHECK = re.compile(r" failed| error|FAILED|===|<test|\{")
_RESULTS = re.compile(
    r"\b[1-9]\d* (?:failed|errors?)\b[\w ,]* in \d+\.\d+s|\bFAILED (?P<test>[^\s:]+\.py::[\w:]+)"
    r"|=== test session starts ===|\bFAILED \((?:failures|errors)=|^(?:<\?xml[^>]*>)?<testsuite"
    r'|^\{"type": ?"run"'
)


class UnreadResults:
    def __init__(self) -> None:
        self._lines: dict[str, str] = {}
        """By the test that they name, if any."""

    def read(self, text: str) -> None:
        if len(self._lines) < _MAX_LINES and _QUICK_CHECK.search(text) and (found := _RESULTS.search(text)):
            self._lines.setdefault(found["test"] or "", text.strip()[:_MAX_QUOTE])

    def check(self, results: Results) -> None:
        """Failures that were read are still worth showing, so then the run is only called incomplete."""
        failed = {function_of(failure.test) for failure in results.failures} if self._lines else set()
        for test, text in self._lines.items():
            if test and function_of(test) in failed:
                continue
            what = f"has test results in a form that cannot be read: {text}"
            if not failed:
                raise UsageError(f"{results.source} {what}")
            results.add_gap(f"the log {what}")
