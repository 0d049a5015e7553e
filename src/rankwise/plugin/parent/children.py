"""Watches the processes that tests without ranks start. What the checkers find there fails that test."""

import contextlib
import os
from collections.abc import Generator, Iterator

import pytest
from msgspec.structs import replace

from rankwise.instruments.scope import Scope
from rankwise.plugin import internals
from rankwise.plugin.details import Details, get_details, set_details
from rankwise.records.finding import FindingError, has_error
from rankwise.session.drivers.background import BackgroundOverseer
from rankwise.session.supervisor.blame import fold
from rankwise.session.supervisor.overseer.worlds import Tidings
from rankwise.support.text import as_plain_text


class ChildWatch:
    def __init__(self, scope: Scope) -> None:
        self._device = scope.device.name
        self._overseer = BackgroundOverseer(scope)
        self._tidings = Tidings()
        self._owner = os.getpid()

    def close(self) -> None:
        if self._is_in_charge():
            self._overseer.close()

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
        if not findings:
            return report
        findings.sort(key=lambda finding: finding.severity != "error")
        details = get_details(report) or Details(device=self._device)
        details = replace(details, findings=(*findings, *details.findings))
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
                self._tidings.add(self._overseer.take(is_last=is_last))
        errors = [finding for finding in fold(self._tidings.findings) if finding.severity == "error"]
        if errors:
            raise FindingError(*errors)
