"""The plugin that finds other harnesses' tests. It is registered only when a device is named."""

import contextlib
import functools
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest
from msgspec.structs import replace

from rankwise._torch.harness import names as harness_names
from rankwise.devices.device import Device
from rankwise.launch.process import children
from rankwise.plugin.harnesses import deepspeed, torch_modules
from rankwise.plugin.options import Options
from rankwise.plugin.parent.reports import describe
from rankwise.plugin.state import IN_RANK, uncaptured
from rankwise.records.finding import FindingError
from rankwise.records.run import Outcome
from rankwise.session.device_choice import AUTO, Choice, choose, install
from rankwise.support.errors import UsageError

if TYPE_CHECKING:
    from rankwise._torch.harness.cases import Launch
    from rankwise.plugin.harnesses.launcher import Launcher


class Harnesses:
    def __init__(self, config: pytest.Config, options: Options) -> None:
        self._config = config
        self._options = options
        self._launcher: Launcher | None = None
        self._item: pytest.Item | None = None
        self._timer: Any = None
        """pytest-timeout's settings for this test."""
        self._has_fixture_classes = False
        patches = pytest.MonkeyPatch()
        config.add_cleanup(patches.undo)
        patch = functools.partial(patches.setattr, raising=False)
        config.add_cleanup(torch_modules.adapt_on_import(self._device, patch, self._launch_for_torch))

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, collector: pytest.Collector, name: str, obj: object) -> None:
        """pytest no longer takes a class for a fixture, as these harnesses have it do."""
        if deepspeed.is_fixture_class(obj):
            self._has_fixture_classes = True
            deepspeed.register_fixture(obj, name, collector, self._launching)

    # Innermost, so that this ends before pytest-cov takes stock.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        tests = sum(map(_is_of_a_harness, session.items)) + self._has_fixture_classes
        try:
            if tests and not self._config.getoption("collectonly") and self._device() is not None:
                self._open(tests).fork_template()
            result = yield
            if self._launcher is not None:
                self._launcher.finish(session)
            return result
        finally:
            if self._launcher is not None:
                self._launcher.close()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        self._item = item
        try:
            return (yield)
        finally:
            self._timer = None
            if self._launcher is not None and IN_RANK not in self._config.stash:
                self._launcher.dismiss_idle_ranks(unless_of=getattr(nextitem, "cls", None))

    @pytest.hookimpl(optionalhook=True, wrapper=True)
    def pytest_timeout_set_timer(self, settings: Any) -> Generator[None, object, object]:
        self._timer = settings
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if _is_of_a_harness(item) and isinstance(self._choice, UsageError):
            pytest.fail(str(self._choice), pytrace=False)  # The harness would skip for want of the device.
        if isinstance(item, pytest.Function) and deepspeed.is_test_class(item.cls):
            deepspeed.ask_for_request(item)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        if not isinstance(item, pytest.Function) or not deepspeed.is_test_class(item.cls):
            return (yield)
        with deepspeed.taking_over(item, self._launching_test):
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.when == "call" and report.passed and _was_never_launched(item):
            report.outcome, report.longrepr = (
                "failed",
                "the test asked for processes and never waited for them",
            )
        launcher = self._launcher
        if launcher is None or not launcher.outcomes or (report.when == "setup" and report.passed):
            return report
        outcome, launcher.outcomes = _merged(launcher.outcomes), []
        if call.excinfo is None or not call.excinfo.errisinstance(FindingError):
            outcome = replace(outcome, status="passed", message="", location=None)  # The report tells.
        describe(item, report, outcome, launcher.notes())
        return report

    @functools.cached_property
    def _choice(self) -> Choice | UsageError:
        """A harness settles on one device when it is imported, so only the first that is named can serve."""
        name = self._options.devices[0]
        try:
            with uncaptured(self._config) if self._item is None else contextlib.nullcontext():
                choice = choose(name, 2 if name == AUTO else 1, self._options.settings)
                install(choice.device)
        except UsageError as error:
            return error
        children.pass_on("harness", functools.partial(torch_modules.show_device_in_rank, choice.device))
        return choice

    def _device(self) -> Device | None:
        return self._choice.device if isinstance(self._choice, Choice) else None

    def _open(self, tests: int) -> "Launcher":
        from rankwise.plugin.harnesses.launcher import Launcher

        if isinstance(self._choice, UsageError):
            raise self._choice
        self._launcher = Launcher(self._config, self._options, self._choice, tests)
        return self._launcher

    @contextlib.contextmanager
    def _launching(self, budget: pytest.Mark | None = None) -> Iterator["Launcher"]:
        """Meanwhile the supervisor keeps pytest-timeout's limit, and so can show every rank's stack."""
        __tracebackhide__ = True
        timer, hooks = self._timer, self._config.hook
        if timer is not None:
            hooks.pytest_timeout_cancel_timer(item=self._item)
        try:
            if IN_RANK in self._config.stash:
                raise UsageError("this test's class starts ranks by itself, so it cannot have a ranks marker")
            launcher = self._launcher or self._open(1)
            launcher.outer_timeout, launcher.budget = timer and timer.timeout, budget
            yield launcher
        except UsageError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        finally:
            if timer is not None:
                hooks.pytest_timeout_set_timer(item=self._item, settings=timer)

    def _launching_test(self) -> contextlib.AbstractContextManager["Launcher"]:
        """A budget covers the test, and not its fixtures."""
        return self._launching(self._item.get_closest_marker("memory_budget") if self._item else None)

    def _launch_for_torch(self, launch: "Launch") -> None:
        with self._launching_test() as launcher:
            launcher.run_for_torch(launch)


def _is_of_a_harness(item: pytest.Item) -> bool:
    owner = getattr(item, "cls", None)
    return owner is not None and (harness_names.is_test_class(owner) or deepspeed.is_test_class(owner))


def _was_never_launched(item: pytest.Item) -> bool:
    return hasattr(getattr(item, "instance", None), harness_names.PENDING)


def _merged(outcomes: list[Outcome]) -> Outcome:
    """A test may launch several times, and goes no further than the first launch that does not pass."""
    *earlier, last = outcomes
    note = (
        f"\n  note: at world size {len(last.ranks)}, after {len(earlier)} runs that passed" if earlier else ""
    )
    return replace(
        last,
        findings=tuple(
            dict.fromkeys(finding for outcome in (last, *earlier) for finding in outcome.findings)
        ),
        traceback=last.traceback + note,
    )
