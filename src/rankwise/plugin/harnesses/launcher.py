"""Gives ranks to another harness's test while it runs. This is all that the harnesses have in common."""

import contextlib
import functools
import os
import sys
import unittest
from collections.abc import Generator, Iterator, Mapping
from typing import Any, Protocol

import pytest
from msgspec.structs import replace

from rankwise._torch.harness import adapting
from rankwise._torch.harness.names import WITH_A_DEVICE
from rankwise.config.settings import DEFAULT_TIMEOUT
from rankwise.devices.device import Device
from rankwise.launch.process import children
from rankwise.plugin.details import Details, get_details, set_details
from rankwise.plugin.harnesses import task, verdicts
from rankwise.plugin.internals import collected_items
from rankwise.plugin.options import Options
from rankwise.plugin.parent.driver import Driver, RanksCannotStart
from rankwise.plugin.parent.reports import describe
from rankwise.plugin.state import IN_RANK, uncaptured
from rankwise.records.checked import Checked
from rankwise.records.finding import FindingError
from rankwise.records.run import Outcome
from rankwise.session.device_choice import AUTO, Choice, DeviceUnavailable, check_room, choose, install
from rankwise.session.drivers.conclusion import conclude
from rankwise.session.job import Job, check_world_size
from rankwise.session.supervisor.blame import judge
from rankwise.session.supervisor.outcomes import to_outcome
from rankwise.session.supervisor.result import Result
from rankwise.support.errors import UsageError


class Adapter(Protocol):
    """A plugin for one harness. It calls `Launcher.run`, within `launching`, in place of that harness."""

    def needs_ranks(self, item: pytest.Item) -> bool: ...


class Launcher:
    def __init__(self, config: pytest.Config, options: Options) -> None:
        self.adapters: list[Adapter] = []
        self._config = config
        self._options = options
        self._driver = Driver(config, options)
        self._item: pytest.Item | None = None
        self._timer: Any = None
        """pytest-timeout's settings for this test."""
        self._outcomes: list[Outcome] = []
        """Of the launches that no report has taken yet."""
        self._checked = Checked()
        self._idle_owner: type | None = None

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        tests = sum(map(self._needs_ranks, collected_items(session)))
        with self._driver.serving(session):
            if tests and not self._config.getoption("collectonly") and self.device_if_available():
                self._open(tests)
                with task.inherited_by_forks(self._config):
                    self._driver.get_ready([self.choice.device])
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        self._item = item
        try:
            return (yield)
        finally:
            self._timer = None
            if IN_RANK not in self._config.stash:
                self._dismiss_idle_ranks(unless_of=getattr(nextitem, "cls", None))

    @pytest.hookimpl(optionalhook=True, wrapper=True)
    def pytest_timeout_set_timer(self, settings: Any) -> Generator[None, object, object]:
        self._timer = settings
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if self._needs_ranks(item) and isinstance(self._choice_or_error, UsageError):
            # The harness would skip for want of the device.
            pytest.fail(str(self._choice_or_error), pytrace=False)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.when == "setup" and report.passed:
            return report
        if not self._outcomes:
            if report.skipped and self._needs_ranks(item) and get_details(report) is None:
                set_details(report, Details(checked=Checked()))
            return report
        outcome = verdicts.merged(self._outcomes)
        self._outcomes = []
        if call.excinfo is None or not call.excinfo.errisinstance(FindingError):
            outcome = replace(outcome, status="passed", message="", location=None)  # The report tells.
        notes = self._driver.notes(self.choice)
        if len(self._options.devices) > 1:
            notes.append(f"tests of other harnesses ran on {outcome.device} alone, the first device named")
        describe(item, report, outcome, notes, self._checked)
        self._checked = Checked()
        return report

    @property
    def choice(self) -> Choice:
        if isinstance(self._choice_or_error, UsageError):
            raise self._choice_or_error
        return self._choice_or_error

    def device_if_available(self) -> Device | None:
        if isinstance(self._choice_or_error, UsageError):
            return None
        return self._choice_or_error.device

    @contextlib.contextmanager
    def launching(self) -> Iterator[None]:
        """Meanwhile the supervisor keeps pytest-timeout's limit, and so can show every rank's stack."""
        __tracebackhide__ = True
        timer, hooks = self._timer, self._config.hook
        if timer is not None:
            hooks.pytest_timeout_cancel_timer(item=self._item)
        try:
            if IN_RANK in self._config.stash:
                raise UsageError("this test's class starts ranks by itself, so it cannot have a ranks marker")
            if not self._driver.is_open:
                self._open(1)
            yield
        except (UsageError, RanksCannotStart) as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        finally:
            if timer is not None:
                hooks.pytest_timeout_set_timer(item=self._item, settings=timer)

    def run(
        self,
        body: task.Body,
        size: object,
        *,
        timeout: float | None,
        environment: Mapping[str, str] | None = None,
        has_torchrun_variables: bool = False,
        init: bool = False,
        selects_device: bool = False,
        backend: str | None = None,
        reuse: bool = False,
        may_crash: bool = False,
        first_rank_status: int | None = None,
        is_fixture: bool = False,
    ) -> None:
        """Returns only if the body has run on every rank and nothing failed."""
        __tracebackhide__ = True
        if environment is None:
            environment = dict(os.environ)
        budget = None
        if self._item is not None and not is_fixture:
            budget = self._item.get_closest_marker("memory_budget")
        job = Job(
            task.BodyTask.of(
                body, budget, environment, has_torchrun_variables, self._driver.coverage.settings()
            ),
            self.choice.device,
            check_world_size(size),
            backend=backend if init else None,
            init=init,
            selects_device=selects_device,
            timeout=self._timeout(timeout),
            sanitize=self._options.settings.sanitize,
            ignore=self._options.ignore,
            reuse=reuse,
            may_crash=may_crash,
            strict=self._options.strict,
            is_device_named=self._options.devices[0] != AUTO,
        )
        result = self._run(job, body.owner)
        verdict = judge(result)
        if not verdict.failed and verdict.skip is None:
            result.findings += verdicts.omissions(result, first_rank_status)
        verdict = conclude(job, result, with_budget=budget is not None)
        self._checked += verdict.checked
        self._outcomes.append(to_outcome(body.name, job, result, verdict))
        verdicts.raise_unless_passed(verdict)

    @functools.cached_property
    def _choice_or_error(self) -> Choice | UsageError:
        """A harness settles on one device when it is imported, so only the first that is named can serve."""
        name = self._options.devices[0]
        try:
            with uncaptured(self._config) if self._item is None else contextlib.nullcontext():
                choice = choose(name, 2 if name == AUTO else 1, self._options.settings)
                install(choice.device)
        except UsageError as error:
            return error
        children.pass_on("harness", functools.partial(adapting.show_device_in_rank, choice.device))
        return choice

    def _needs_ranks(self, item: pytest.Item) -> bool:
        return any(adapter.needs_ranks(item) for adapter in self.adapters)

    def _open(self, tests: int) -> None:
        device = self.choice.device
        modules = []
        if not device.is_real:  # There these imports start the driver, and a template could then not fork.
            modules = [name for name in WITH_A_DEVICE if name in sys.modules]
        self._driver.open(tests, functools.partial(adapting.preload, device, modules))

    def _run(self, job: Job, owner: type) -> Result:
        if job.init or job.selects_device:
            try:
                check_room(job.device, job.size)
            except DeviceUnavailable as lack:
                raise unittest.SkipTest(str(lack)) from None
        if job.reuse:
            self._dismiss_idle_ranks(unless_of=owner)
            self._idle_owner = owner
        return self._driver.run(job, self._item, shows_output=True, keep_devices=job.reuse)

    def _dismiss_idle_ranks(self, unless_of: type | None) -> None:
        if self._idle_owner is not None and self._idle_owner is not unless_of:
            self._driver.pool.dismiss_idle_ranks()
            self._idle_owner = None

    def _timeout(self, of_harness: object) -> float:
        """The harness's limit stands unless the project has set one."""
        if of_harness is not None and not (isinstance(of_harness, int | float) and of_harness >= 0):
            raise UsageError(f"the harness's time-out must be a number of seconds, not {of_harness!r}")
        chosen = self._options.settings.timeout
        if chosen is None:
            chosen = DEFAULT_TIMEOUT if of_harness is None else of_harness
        of_pytest = self._timer.timeout if self._timer is not None else None
        return min(filter(None, (chosen, of_pytest)), default=0)
