"""Watches the processes that tests without ranks start. What the checkers find there fails that test."""

import contextlib
import os
from collections.abc import Generator, Iterator

import pytest
from msgspec.structs import replace

from rankwise.instruments.scope import Scope
from rankwise.plugin import internals
from rankwise.plugin.details import Details, get_details, set_details
from rankwise.records.checked import Checked
from rankwise.records.finding import FindingError, has_error
from rankwise.session.drivers.background import BackgroundOverseer
from rankwise.session.supervisor.blame import fold
from rankwise.session.supervisor.overseer.worlds import Tidings
from rankwise.support.text import as_plain_text


class ChildWatch:
    def __init__(self, scope: Scope, *, strict: bool) -> None:
        self._scope = scope
        self._strict = strict
        self._overseer = BackgroundOverseer(scope)
        self._tidings = Tidings()
        self._owner = os.getpid()

    def close(self) -> None:
        if self._is_in_charge():
            self._overseer.close()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        """No test may have been there to take a finding, as for a process that a conftest started."""
        result = yield
        for finding in self._overseer.take(is_last=True).findings:
            if finding.severity == "error":
                session.testsfailed += 1
                session.shouldfail = f"in a process that no test started: {as_plain_text(str(finding))}"
                raise session.Failed(session.shouldfail)
        return result

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self) -> Generator[None]:
        __tracebackhide__ = True
        with self._watching():
            return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self) -> Generator[None]:
        __tracebackhide__ = True
        with self._watching():
            return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self, nextitem: pytest.Item | None) -> Generator[None]:
        __tracebackhide__ = True
        with self._watching(is_last=nextitem is None):
            return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        tidings, self._tidings = self._tidings, Tidings()
        findings = fold(tidings.findings)
        if report.failed:
            findings += fold(tidings.casualties)
        if not findings and not tidings.checked.ranks:
            return report
        findings.sort(key=lambda finding: finding.severity != "error")
        details = get_details(report) or Details(device=self._scope.device.name)
        details = replace(details, findings=(*findings, *details.findings), checked=tidings.checked)
        if has_error(findings):
            cause = findings[0]
            at = next(iter(cause.locations), None)
            texts = [str(finding) for finding in findings if finding.severity == "error"]
            if report.failed and cause.message not in report.longreprtext:
                texts.append(report.longreprtext)
            place = (at.path, at.line) if at else internals.item_place(item)
            report.outcome = "failed"
            report.longrepr = internals.failure_text(
                as_plain_text("\n\n".join(texts)), *place, cause.headline
            )
            details = replace(details, message=cause.headline, location=at)
        set_details(report, details)
        return report

    def _weigh(self, tidings: Tidings) -> None:
        if not tidings.findings and not tidings.checked.ranks:
            return
        from rankwise.session.drivers.conclusion import conclude_watched

        # Ranks that failed as the test expected had no chance to do more.
        checked = Checked() if tidings.casualties else tidings.checked
        tidings.findings, proven = conclude_watched(
            self._scope, fold(tidings.findings), checked, strict=self._strict, is_device_named=True
        )
        tidings.checked += Checked(not_checked=proven.not_checked)

    def _is_in_charge(self) -> bool:
        """A rank is a fork of pytest, with its plugins. Its children are its supervisor's business."""
        return os.getpid() == self._owner

    @contextlib.contextmanager
    def _watching(self, *, is_last: bool = False) -> Iterator[None]:
        """An error is raised, and not only reported, so that `xfail` and reruns see a failure."""
        __tracebackhide__ = True
        if not self._is_in_charge():
            yield
            return
        self._overseer.start()
        try:
            yield
        finally:
            if self._is_in_charge():
                self._tidings = self._overseer.take(is_last=is_last)
        self._weigh(self._tidings)
        errors = [finding for finding in self._tidings.findings if finding.severity == "error"]
        if errors:
            raise FindingError(*errors)
