"""Finds what made pytest's exit status besides its tests, and which tests never got their turn."""

from collections.abc import Sequence

import pytest

from rankwise.plugin.state import COLLECTED_IN_LEGS
from rankwise.records.finding import Finding
from rankwise.records.run import FAILED_OUTSIDE_TESTS, INCOMPLETE_RUN


class ExitCauses:
    """A pytest plugin. It compares pytest's own totals with the reports, so it needs no list of causes."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._session: pytest.Session | None = None
        self._collected: set[str] = set()
        self._judged: set[str] = set()
        self._failed_reports = 0
        self._has_collection_error = False
        self._interruption = ""
        self._shown: set[Finding] = set()

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._session = session

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self._collected.update(ids)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if not self._config.getoption("collectonly"):
            self._collected.update(item.nodeid for item in session.items)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._failed_reports += 1
            self._has_collection_error = True

    # As early as the session counts them, since other plugins rewrite reports.
    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed and not hasattr(report, "wasxfail"):
            self._failed_reports += 1
        if report.when not in ("setup", "call"):
            self._judged.add(report.nodeid)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._interruption = excinfo.exconly().partition("\n")[0]

    def findings(self, status: int) -> list[Finding]:
        if self._has_collection_error and status == pytest.ExitCode.INTERRUPTED:
            return []
        findings = []
        if gap := self._gap():
            findings.append(Finding(code=INCOMPLETE_RUN, message=gap))
        if failure := self._failure_outside_tests(status):
            findings.append(Finding(code=FAILED_OUTSIDE_TESTS, message=failure))
        return findings

    def news(self, status: int) -> list[Finding]:
        """The findings that the terminal has not had yet. pytest itself says why it stops early."""
        news = []
        for finding in self.findings(status):
            is_told = finding.code == INCOMPLETE_RUN and bool(self._stop_reason)
            if not is_told and finding not in self._shown:
                news.append(finding)
        self._shown.update(news)
        return news

    @property
    def is_at_failure_limit(self) -> bool:
        limit = self._config.getoption("maxfail", 0)
        return bool(limit) and self._failed_reports >= limit

    @property
    def _stop_reason(self) -> str:
        if self._session is None:
            return self._interruption
        return self._interruption or str(self._session.shouldfail or self._session.shouldstop or "")

    def _gap(self) -> str:
        self._collected.update(self._config.stash.get(COLLECTED_IN_LEGS, ()))
        missing = len(self._collected - self._judged)
        if not missing:
            return f"pytest was interrupted ({self._interruption})" if self._interruption else ""
        words = f"{missing:,} of {len(self._collected):,} tests did not run to their end"
        return f"{words} ({self._stop_reason})" if self._stop_reason else words

    def _failure_outside_tests(self, status: int) -> str:
        session = self._session
        if status == pytest.ExitCode.OK or session is None:
            return ""
        if session.shouldfail and not self.is_at_failure_limit:
            return str(session.shouldfail)
        if session.testsfailed > self._failed_reports:
            return "a plugin failed the run, as pytest-cov does when coverage is too low"
        if self._is_explained(status):
            return ""
        return f"pytest ended with status {status}, which its tests do not explain"

    def _is_explained(self, status: int) -> bool:
        if status == pytest.ExitCode.TESTS_FAILED and self._failed_reports:
            return True
        if status == pytest.ExitCode.NO_TESTS_COLLECTED:
            return not self._collected
        return bool(self._interruption)
