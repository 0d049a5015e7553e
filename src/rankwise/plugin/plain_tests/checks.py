"""On a porting target, names what a test without ranks does that only CUDA allows."""

import os
from collections.abc import Generator

import pytest
from msgspec.structs import replace

from rankwise.instruments.catalogue import IN_PLAIN_TESTS
from rankwise.instruments.host import Host, Seat
from rankwise.instruments.scope import Scope
from rankwise.plugin.details import Details, get_details, set_details
from rankwise.plugin.options import Options
from rankwise.records.finding import Finding, has_error
from rankwise.records.run import Attachment
from rankwise.session.device_choice import choose
from rankwise.support.text import as_plain_text


class PlainChecks:
    """A pytest plugin, and the `Sink` of its instruments."""

    def __init__(self, options: Options) -> None:
        choice = choose(options.devices[0], 1, options.settings)
        self._note = f"using {choice}"
        self._scope = Scope(choice.device, 1, options.ignore)
        self._host = Host(self, Seat(0, 1, choice.device.kind))
        self._owner = os.getpid()
        self._findings: list[Finding] = []
        """Of the present test."""
        self._told = 0

    def report(self, finding: Finding) -> None:
        locations = tuple(replace(at, rank=None) for at in finding.locations)
        self._findings.append(replace(finding, ranks=(), locations=locations))

    def attach(self, attachment: Attachment) -> None:
        """These instruments have none."""

    def publish(self, frame: bytes) -> None:
        """These instruments have no watchers."""

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        if not self._is_plain(item):
            return (yield)
        self._findings, self._told = [], 0
        self._host.start(self._scope, IN_PLAIN_TESTS)
        try:
            return (yield)
        finally:
            self._host.end(finished=False)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        details = get_details(report) or Details()
        if not self._is_plain(item) or details.ranks or (report.when == "setup" and report.passed):
            return report
        # A failure shows every warning of its test, since one of them may be its cause.
        findings = self._findings[0 if report.failed else self._told :]
        if report.failed and call.excinfo and (cause := self._host.explain(call.excinfo.value)):
            self.report(cause)
            findings.insert(0, self._findings.pop())
        self._told = len(self._findings)
        if has_error(findings) and report.passed:  # An instrument has crashed.
            report.outcome, report.longrepr = "failed", _as_text(findings)
        elif findings and report.failed:
            report.sections = [*report.sections, ("rankwise", _as_text(findings))]
        notes = (*details.notes, self._note)
        set_details(report, replace(details, findings=(*details.findings, *findings), notes=notes))
        return report

    def _is_plain(self, item: pytest.Item) -> bool:
        """A rank is a fork of pytest, with its plugins, and has instruments of its own."""
        return os.getpid() == self._owner and not item.get_closest_marker("ranks")


def _as_text(findings: list[Finding]) -> str:
    return as_plain_text("\n".join(map(str, findings)))
