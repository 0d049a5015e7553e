"""Adds up what the session's tests have checked, for its closing line and its JSON."""

from collections.abc import Generator

import pytest

from rankwise.plugin.details import get_details
from rankwise.plugin.state import CHECKED
from rankwise.records.checked import Checked


class ClosingLine:
    """A session in which no test asked for ranks has none."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._total = Checked()
        self._skipped = 0

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        details = get_details(report)
        if details is None or details.checked is None:
            return
        self._total += details.checked
        if report.skipped and not hasattr(report, "wasxfail"):
            self._skipped += 1
        skips = Checked()
        if self._skipped:
            skips = Checked(not_checked=(f"{self._skipped} test{'s' * (self._skipped > 1)} (skipped)",))
        self._config.stash[CHECKED] = self._total + skips

    # Outermost, so that only pytest's own totals come after it.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> Generator[None]:
        yield
        if CHECKED in self._config.stash:
            terminalreporter.line(f"rankwise: {self._config.stash[CHECKED].closing_line()}")
