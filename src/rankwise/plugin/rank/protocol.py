"""pytest inside a rank: it runs tests as usual, and its reports go to the supervisor."""

import atexit
import sys
import traceback
import unittest
import warnings
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import pytest

from rankwise.launch.process import shutdown
from rankwise.plugin import internals
from rankwise.plugin.state import IN_RANK
from rankwise.plugin.variants import by_key
from rankwise.records.finding import Location
from rankwise.session.messages import Failure, Skip
from rankwise.support.errors import UsageError
from rankwise.support.text import cut_middle

if TYPE_CHECKING:
    from rankwise.session.rank.lifecycle import Rank

REPORT = "report"
WARNING = "warning"
EXIT = "exit"

WarningFields = tuple[str, str, str, str, int]

_MAX_SECTION_CHARACTERS = 64 * 1024
_REPORTING_HOOKS = (
    "pytest_runtest_logstart",
    "pytest_runtest_logreport",
    "pytest_runtest_logfinish",
    "pytest_warning_recorded",
    "pytest_exception_interact",
)
_PARENT_PLUGINS = (
    "rankwise-runner",
    "rankwise-recorder",
    "rankwise-children",
    "rankwise-plain-checks",
    "_cov",
    "_cov_contexts",
)


class RankSession:
    """Made in the template where that is a fork of pytest, and otherwise in each rank."""

    def __init__(self, session: pytest.Session) -> None:
        self._session = session
        self._config = config = session.config
        self._items = by_key(internals.collected_items(session))
        self._failure: Failure | None = None
        self._failed_subtests: list[Failure] = []
        self._collection_errors: list[str] = []
        for name in _PARENT_PLUGINS:
            if config.pluginmanager.hasplugin(name):
                config.pluginmanager.unregister(name=name)
        self._item: pytest.Item | None = None
        config.pluginmanager.register(self, "rankwise-rank")
        internals.keep_only(config, self, _REPORTING_HOOKS)
        internals.keep_standard_protocol(config)

    def enter(self, rank: "Rank") -> None:
        """Once in each rank."""
        self._rank = self._config.stash[IN_RANK] = rank
        internals.send_output_to_standard_streams(self._config)
        atexit.register(self._tear_down_at_exit)

    def collect(self, key: str, path: Path) -> None:
        if key not in self._items:
            self._session.perform_collect([str(path)])
            self._items |= by_key(self._session.items)
        if key not in self._items:
            why = (
                "\n".join(self._collection_errors) or "Test ids must not depend on chance or on the process."
            )
            raise UsageError(f"the rank did not find {key} when it imported {path.name} itself.\n{why}")

    def run(self, rank: "Rank", key: str, next_key: str | None, base_temp: Path) -> None:
        self._rank = self._config.stash[IN_RANK] = rank
        self._item = item = self._items[key]
        self._failed_subtests.clear()
        internals.set_base_temp(self._config, base_temp)
        internals.tear_down_for(self._session, item)
        try:
            item.ihook.pytest_runtest_protocol(item=item, nextitem=self._items.get(next_key or ""))
        except pytest.exit.Exception as request:
            rank.send(EXIT, request.msg)
            if not rank.has_concluded:
                rank.fail(request)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._collection_errors.append(report.longreprtext)

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self) -> bool:
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        if getattr(item, "instance", None) is not None:
            self._equip_test_case(item)
            return (yield)
        yield  # Before 8.2, pytest makes a unittest case only during the set-up.
        self._equip_test_case(item)
        return None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        if self._rank.is_forked_child():
            shutdown.leave_fork(call.excinfo and call.excinfo.value)
        report = yield
        self._failure = None
        if call.excinfo is not None and (report.failed or hasattr(report, "wasxfail")):
            self._failure = self._rank.describe(call.excinfo.value, report.longreprtext)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        failure, self._failure = self._failure, None
        if report.failed and failure is None and not _passed_unexpectedly(report):
            failure = Failure(message=report.longreprtext.strip() or "failed", traceback=report.longreprtext)
        if _passed_unexpectedly(report):
            failure = None  # Whether it did is for all the ranks together to say.
        self._send(report, failure)
        if internals.is_subtest(report):
            if failure is not None and report.failed:
                self._failed_subtests.append(failure)
        elif failure is not None and (report.failed or failure.lost_peer):
            self._rank.fail(failure)
        elif report.when == "call" and self._failed_subtests:
            self._fail_for_subtests()
        elif report.skipped:
            self._rank.skip(_skip(report))

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage) -> None:
        if self._item is not None:  # Not those that pytest replays from before this plugin.
            self._rank.send(WARNING, warning_fields(warning_message))

    def pytest_exception_interact(self, call: pytest.CallInfo[Any], report: pytest.TestReport) -> None:
        if not self._config.getoption("usepdb", False) or call.excinfo is None or self._item is None:
            return
        if not self._rank.describe(call.excinfo.value, "").lost_peer:
            self._rank.take_terminal()
            print(report.longreprtext, file=sys.stdout)
            internals.post_mortem(call.excinfo.tb)

    def pytest_enter_pdb(self) -> None:
        self._rank.take_terminal()

    def pytest_leave_pdb(self) -> None:
        if sys.gettrace() is None:  # Otherwise a breakpoint is set, and the debugger will be back.
            self._rank.give_back_terminal()

    def _equip_test_case(self, item: pytest.Item) -> None:
        """unittest methods take no fixtures, so they get `self.world`."""
        case = getattr(item, "instance", None)
        if isinstance(case, unittest.TestCase) and not hasattr(type(case), "world"):
            case.world = self._rank.world  # type: ignore[attr-defined]
        if not item.get_closest_marker("xfail"):
            internals.on_unittest_failure(item, self._fail_at_once)

    def _tear_down_at_exit(self) -> None:
        """Fixtures were kept for a next test that has not come. Python would only print their errors."""
        try:
            internals.tear_down_for(self._session, None)
        except BaseException:
            traceback.print_exc()
            shutdown.leave(1, with_handlers=False)

    def _fail_at_once(self, error: BaseException, text: str) -> None:
        """A tearDown that communicates may never return, now that the ranks are out of step."""
        is_failure = not isinstance(error, pytest.skip.Exception | pytest.xfail.Exception)
        if is_failure and not self._rank.is_forked_child():
            self._rank.fail(self._rank.describe(error, text))

    def _fail_for_subtests(self) -> None:
        own = [failure for failure in self._failed_subtests if not failure.lost_peer]
        first = (own or self._failed_subtests)[0]
        message = f"contains {len(own)} failed subtest{'s' * (len(own) > 1)}"
        assert self._item is not None
        place = Location(*internals.item_place(self._item), self._rank.world.rank)
        self._rank.fail(Failure(message=message, location=first.location or place) if own else first)

    def _send(self, report: pytest.TestReport, failure: Failure | None) -> None:
        report.sections = [
            (title, cut_middle(text, _MAX_SECTION_CHARACTERS)) for title, text in report.sections
        ]
        data = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        if failure is not None:
            data["longrepr"] = failure.traceback
        self._rank.post(REPORT, {"report": _with_text_keys(data), "failure": msgspec.to_builtins(failure)})


def _with_text_keys(value: object) -> object:
    """Properties, and what plugins add to a report, may hold dictionaries that JSON cannot."""
    if isinstance(value, dict):
        return {str(key): _with_text_keys(item) for key, item in value.items()}
    return [_with_text_keys(item) for item in value] if isinstance(value, list | tuple) else value


def _passed_unexpectedly(report: pytest.TestReport) -> bool:
    return report.failed and report.longreprtext.startswith(("[XPASS(strict)]", "Unexpected success"))


def _skip(report: pytest.TestReport) -> Skip:
    if hasattr(report, "wasxfail"):
        return Skip(report.wasxfail, is_expected_failure=True)
    reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
    return Skip(reason.removeprefix("Skipped: "))


def warning_fields(warning: warnings.WarningMessage) -> WarningFields:
    category = warning.category
    return str(warning.message), category.__module__, category.__name__, warning.filename, warning.lineno
