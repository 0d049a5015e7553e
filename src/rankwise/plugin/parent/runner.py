"""The parent's side of a `ranks` test: send it to the ranks, and report one result."""

import functools
from collections.abc import Generator
from typing import Any

import pytest

from rankwise.compare.recording import RUNS_FOR_A_REFERENCE
from rankwise.plugin import internals
from rankwise.plugin.details import Details, set_details
from rankwise.plugin.options import Options
from rankwise.plugin.parent.driver import Driver, RanksCannotStart
from rankwise.plugin.parent.machines import lead_or_serve
from rankwise.plugin.parent.planning import Plan, Refusal, plan
from rankwise.plugin.parent.reports import MergedReports, local_report, replay_warnings
from rankwise.plugin.rank import task
from rankwise.plugin.state import uncaptured
from rankwise.records.checked import Checked
from rankwise.session.drivers.conclusion import conclude
from rankwise.session.job import Job

_OUTER_TIMEOUT = pytest.StashKey[float]()


class RankRunner:
    def __init__(self, config: pytest.Config, options: Options) -> None:
        self._config = config
        self._options = options
        self._plans: dict[pytest.Item, Plan | Refusal] = {}
        self._driver = Driver(config, options)
        self._random_state = task.RandomState()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        items = [item for item in internals.collected_items(session) if item.get_closest_marker("ranks")]
        if not items or self._config.getoption("collectonly"):
            return (yield)
        with self._driver.serving(session):
            with uncaptured(self._config):
                self._plans = {item: plan(item, self._options) for item in items}
            self._open(session)
            return (yield)

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item, settings: Any) -> bool | None:
        """The supervisor keeps pytest-timeout's limit instead, and so can show every rank's stack."""
        if item not in self._plans:
            return None
        item.stash[_OUTER_TIMEOUT] = settings.timeout
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        if item not in self._plans:
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        *reports, teardown = self._reports(item, nextitem)
        for report in reports:
            item.ihook.pytest_runtest_logreport(report=report)
        # Tests before this one may have left fixtures here that the next does not share.
        own = local_report(item, "teardown", lambda: internals.tear_down_for(item.session, nextitem))
        item.ihook.pytest_runtest_logreport(report=own if own.failed and not teardown.failed else teardown)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if item.get_closest_marker("ranks"):
            pytest.fail("another plugin ran this ranks test without its ranks", pytrace=False)
        if item.get_closest_marker("same_as"):
            pytest.fail("@pytest.mark.same_as needs @pytest.mark.ranks(n) too", pytrace=False)

    def _open(self, session: pytest.Session) -> None:
        plans = [entry for entry in self._plans.values() if isinstance(entry, Plan)]
        if not plans and self._options.torchrun is None:
            return
        devices = [entry.choice.device for entry in plans]
        references = [entry.same_as.device for entry in plans if entry.same_as]
        self._driver.open(len(plans) + RUNS_FOR_A_REFERENCE * len(references))
        with task.inherited_by_forks(session, self._random_state):
            self._driver.get_ready(dict.fromkeys(devices + references), task.adopt_session)
        if torchrun := self._options.torchrun:
            pool = self._driver.pool
            pool.cluster = lead_or_serve(torchrun, session, pool, self._options, self._task)

    def _reports(self, item: pytest.Item, next_item: pytest.Item | None) -> list[pytest.TestReport]:
        entry = self._plans[item]
        setup = local_report(item, "setup", lambda: self._check(item, entry))
        if isinstance(entry, Refusal) or not setup.passed:
            set_details(setup, Details(checked=Checked()))
            return [setup, local_report(item, "teardown")]
        try:
            return self._run(item, entry, next_item)
        except RanksCannotStart as error:
            reason = str(error)
            failed = local_report(item, "setup", lambda: pytest.fail(reason, pytrace=False))
            return [failed, local_report(item, "teardown")]

    def _check(self, item: pytest.Item, entry: Plan | Refusal) -> None:
        reason = internals.skip_reason(item)
        if reason is None and isinstance(entry, Refusal):
            if not entry.is_skip:
                pytest.fail(entry.reason, pytrace=False)
            reason = entry.reason
        if reason is None and isinstance(entry, Plan) and entry.marker.requires:
            reason = self._missing_capabilities(entry)
        if reason is not None:
            raise pytest.skip.Exception(reason, _use_item_location=True)

    def _missing_capabilities(self, entry: Plan) -> str | None:
        from rankwise.doctor.examination import missing_capabilities

        device, run = entry.choice.device, functools.partial(self._driver.pool.run, echo=None, here=True)
        missing = missing_capabilities(device, entry.marker.requires, backend=entry.marker.backend, run=run)
        return "; ".join(f"{device.name} lacks {name} ({why})" for name, why in missing.items()) or None

    def _run(self, item: pytest.Item, entry: Plan, next_item: pytest.Item | None) -> list[pytest.TestReport]:
        job = self._job(item, entry, None)
        following = self._plans.get(next_item) if next_item is not None else None
        shares_ranks = False
        if job.reuse and isinstance(following, Plan):
            next_job = following.job(job.task, self._options)
            shares_ranks = next_job.reuse and next_job.crew_key == job.crew_key
        if shares_ranks:
            job = self._job(item, entry, next_item)
        is_live = self._shows_output_live()
        run = functools.partial(self._driver.run, item=item, shows_output=is_live, keep_devices=shares_ranks)
        if entry.same_as is None:
            result = run(job)
        else:
            job, result = entry.same_as.run(job, run)
        replay_warnings(item, result)
        for state in result.ranks:
            for reason in state.values(task.EXIT):
                item.session.shouldstop = reason
        cluster = self._driver.pool.cluster
        if cluster is not None and not cluster.is_whole:
            item.session.shouldfail = "a machine was lost"
        notes = self._driver.notes(entry.choice)
        if result.answer is not None:
            from rankwise.dry.analysis.answer import headline  # It loads numpy.

            notes.append(f"{item.nodeid}: {headline(result.answer)}")
        verdict = conclude(job, result, with_budget=item.get_closest_marker("memory_budget") is not None)
        return MergedReports(item, job, result, verdict, notes, with_output=not is_live).all()

    def _shows_output_live(self) -> bool:
        is_captured = self._config.getoption("capture", "no") not in ("no", "tee-sys")
        return not is_captured or bool(self._config.getoption("setupshow", False))

    def _job(self, item: pytest.Item, entry: Plan, next_item: pytest.Item | None) -> Job:
        return entry.job(self._task(item, next_item), self._options, item.stash.get(_OUTER_TIMEOUT, None))

    def _task(self, item: pytest.Item, next_item: pytest.Item | None) -> task.TestTask:
        return task.TestTask.of(item, next_item, self._driver.coverage.settings())
