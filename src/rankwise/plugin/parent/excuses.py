"""Turns a known failure into an expected one, and its unexpected pass into a failure."""

import datetime
import functools
from collections.abc import Generator, Iterable, Sequence
from pathlib import Path

import pytest
from msgspec.structs import replace

from rankwise.plugin import internals
from rankwise.plugin.details import Details, get_details, set_details
from rankwise.plugin.plain_tests.devices import device_of
from rankwise.plugin.state import COLLECTED_IN_LEGS, MAY_BE_EXCUSED, project
from rankwise.records.finding import Finding, Location
from rankwise.records.run import Outcome
from rankwise.session.environment import describe_environment
from rankwise.support.errors import UsageError
from rankwise.support.text import as_plain_text
from rankwise.triage.causes import Cause
from rankwise.triage.ledger.entry import Entry, Setting, make_entry
from rankwise.triage.ledger.file import (
    Listing,
    expired_finding,
    names_one_file,
    read_ledger,
    unexpected_pass_finding,
)
from rankwise.triage.names import NameSet, file_of
from rankwise.triage.readers.record import causes_of_outcome
from rankwise.triage.results import Excuse

_NARROWING_OPTIONS = ("keyword", "markexpr", "deselect", "lf", "stepwise", "ignore", "ignore_glob")


class KnownFailures:
    def __init__(self, config: pytest.Config) -> None:
        root, settings = project(config)
        self._config = config
        self._ledger = read_ledger(root / settings.known_failures)
        self._today = datetime.date.today()
        self._items: dict[str, pytest.Item] = {}
        """Empty in xdist's controller, whose workers have judged the reports already."""
        self._collected: Sequence[str] | None = None
        self._devices: set[str] = set()
        self._flaky_failures: dict[str, str] = {}
        self._subtest_excuses: dict[str, list[str | None]] = {}
        """For each failed subtest of a test, the reason why it is expected, if it is."""

    def watch(self, items: Iterable[pytest.Item]) -> None:
        self._items = {item.nodeid: item for item in items}
        self._collected = list(self._items)
        for test, item in self._items.items():
            if item.get_closest_marker("known_failure") or self._ledger.listings_of(test):
                item.stash[MAY_BE_EXCUSED] = True

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self._collected = ids

    # Outermost, and not in `makereport`, which the merged reports of a `ranks` test never pass through.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None, None, None]:
        is_telling = report.failed or (report.when == "call" and report.passed)
        if is_telling and (item := self._items.get(report.nodeid)):
            try:
                self._judge(report, item)
            except UsageError as error:
                report.outcome, report.longrepr = "failed", as_plain_text(str(error))
        excuse = Excuse.in_reason(getattr(report, "wasxfail", ""))
        if excuse is not None and excuse.flaky:
            self._flaky_failures[report.nodeid] = str(report.wasxfail)
        if report.when == "call" and self._ledger.entries:
            self._devices.add(device_of(report, self._config))
        return (yield)

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        findings = list(self._ledger.expired_findings(self._today))
        self._collected = self._config.stash.get(COLLECTED_IN_LEGS, self._collected)
        if self._collected is not None:
            files = NameSet(map(file_of, self._collected))
            unmatched = self._ledger.unmatched(self._collected)
            findings += self._ledger.unmatched_findings(
                one for one in unmatched if self._is_stale(one, files)
            )
        # A log that only counted these could not be told from one in which a test was silenced.
        flaky = {} if terminalreporter.hasopt("x") else self._flaky_failures
        if findings or flaky:
            terminalreporter.section("rankwise known failures", yellow=True)
        for test, reason in flaky.items():
            terminalreporter.line(as_plain_text(f"XFAIL {test} - {reason}"))
        for finding in findings:
            terminalreporter.line(as_plain_text(str(finding)))

    def _judge(self, report: pytest.TestReport, item: pytest.Item) -> None:
        marked = [_entry_of(mark) for mark in item.iter_markers("known_failure")]
        entries = [*marked, *self._ledger.entries_of(item.nodeid)]
        if not entries:
            return
        for entry in marked:
            if entry.has_expired(self._today):
                _add_finding(report, expired_finding(entry, Location(*internals.item_place(item))))
        setting = Setting(device_of(report, self._config), self._torch, self._today)
        if report.failed and (causes := _own_causes(report)):
            self._judge_failure(report, causes, entries, setting)
        elif not internals.is_subtest(report):
            self._judge_whole(report, item, [entry for entry in entries if not entry.why_not_in(setting)])

    def _judge_failure(
        self, report: pytest.TestReport, causes: Sequence[Cause], entries: Sequence[Entry], setting: Setting
    ) -> None:
        """Every cause must be known: a second rank may have failed in a new way."""
        held = [entry for entry in entries if not entry.why_not_in(setting)]
        covering = [next((entry for entry in held if entry.matches(cause)), None) for cause in causes]
        reason = covering[0].excuse.as_reason(causes[0]) if covering[0] and all(covering) else None
        if internals.is_subtest(report):
            self._subtest_excuses.setdefault(report.nodeid, []).append(reason)
        if reason is not None:
            _excuse(report, reason)
            return
        lines = (
            f"{entry.issue} does not cover this: {entry.why_not_in(setting) or f'it is for {entry.match!r}'}"
            for entry in entries
        )
        unknown = [cause for cause, entry in zip(causes, covering, strict=True) if entry is None]
        text = "\n".join([*lines, *(f"not known: {cause.headline}" for cause in unknown)])
        report.sections = [*report.sections, ("rankwise known failures", as_plain_text(text))]

    def _judge_whole(self, report: pytest.TestReport, item: pytest.Item, held: Sequence[Entry]) -> None:
        """The test has no error of its own, though its subtests may have."""
        reasons = self._subtest_excuses.pop(item.nodeid, [])
        strict = [entry for entry in held if not entry.flaky]
        if reasons:
            if reasons[0] is not None and all(reasons):
                _excuse(report, reasons[0])
        elif strict and report.passed and not hasattr(report, "wasxfail"):
            finding = unexpected_pass_finding(item.nodeid, strict[0])
            text, headline = as_plain_text(str(finding)), as_plain_text(finding.headline)
            report.outcome = "failed"
            report.longrepr = internals.failure_text(text, *internals.item_place(item), headline)
            _add_finding(report, finding)

    @functools.cached_property
    def _torch(self) -> str:
        return describe_environment([]).torch

    def _is_stale(self, listing: Listing, collected_files: NameSet) -> bool:
        """A run of a part of the suite says nothing about the rest."""
        config, path = self._config, names_one_file(listing.pattern)
        is_collected = bool(path and collected_files.find(path))
        if "/" in path and not is_collected:
            return not any((root / path).exists() for root in (config.rootpath, self._ledger.path.parent))
        limit = self._ledger.entries[listing.number].devices
        if (limit and not self._devices.intersection(limit)) or self._is_narrowed:
            return False
        is_whole_suite = config.args_source != pytest.Config.ArgsSource.ARGS or config.rootpath in (
            Path(config.invocation_params.dir, argument).resolve() for argument in config.args
        )
        return is_collected or (is_whole_suite and not (path and (config.rootpath / path).exists()))

    @property
    def _is_narrowed(self) -> bool:
        has_filter = any(self._config.getoption(name, None) for name in _NARROWING_OPTIONS)
        return has_filter or any("::" in argument for argument in self._config.args)


def _entry_of(mark: pytest.Mark) -> Entry:
    where = "@pytest.mark.known_failure"
    positional = dict(zip(("issue", "match"), mark.args, strict=False))
    if len(mark.args) > len(positional) or positional.keys() & mark.kwargs.keys() or "tests" in mark.kwargs:
        raise UsageError(f"{where} takes issue, match, devices, torch, flaky, expires and reason, once each")
    return make_entry(
        {key: value for key, value in {**positional, **mark.kwargs}.items() if value is not None}, where
    )


def _own_causes(report: pytest.TestReport) -> list[Cause]:
    details = get_details(report) or Details()
    crash = getattr(report.longrepr, "reprcrash", None)
    outcome = Outcome(
        test=report.nodeid,
        status="failed",
        message=str(crash.message) if crash else "",
        traceback=report.longreprtext,
        output="".join(text for _, text in report.sections),
        ranks=details.ranks,
        findings=details.findings,
    )
    return [cause for cause in causes_of_outcome(outcome) if not cause.only_counts_subtests]


def _excuse(report: pytest.TestReport, reason: str) -> None:
    report.outcome, report.wasxfail = "skipped", as_plain_text(reason)
    set_details(report, replace(get_details(report) or Details(), message=reason))


def _add_finding(report: pytest.TestReport, finding: Finding) -> None:
    details = get_details(report) or Details()
    set_details(report, replace(details, findings=(*details.findings, finding)))
