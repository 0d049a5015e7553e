"""Gives another harness's test its ranks, and turns their verdict into that test's own."""

import functools
import os
import sys
import unittest
from collections.abc import Mapping
from typing import TYPE_CHECKING

import pytest

from rankwise._torch.harness.names import WITH_A_DEVICE
from rankwise.config.settings import Settings
from rankwise.launch.template import TemplateError
from rankwise.plugin.coverage_data import CoverageCollector
from rankwise.plugin.harnesses import task, torch_modules
from rankwise.plugin.options import Options
from rankwise.plugin.parent import pools
from rankwise.plugin.state import harmless_threads
from rankwise.records.finding import Finding, FindingError, name_ranks
from rankwise.records.run import Outcome
from rankwise.session.device_choice import Choice, DeviceUnavailable, check_room
from rankwise.session.job import Job, check_world_size
from rankwise.session.supervisor.blame import Verdict, judge
from rankwise.session.supervisor.outcomes import to_outcome
from rankwise.session.supervisor.result import Result
from rankwise.support.errors import UsageError

if TYPE_CHECKING:
    from rankwise._torch.harness.cases import Launch


class Launcher:
    def __init__(self, config: pytest.Config, options: Options, choice: Choice, tests: int) -> None:
        self.device = device = choice.device
        self.outcomes: list[Outcome] = []
        """Of the launches that no report has taken yet."""
        self.outer_timeout: float | None = None
        self.budget: pytest.Mark | None = None
        self._config = config
        self._options = options
        self._choice = choice
        self._coverage = CoverageCollector()
        # On a real device these imports start the driver, after which a template could not fork.
        modules = [] if device.is_real else [name for name in WITH_A_DEVICE if name in sys.modules]
        self._pool = pools.open_pool(config, tests, functools.partial(torch_modules.preload, device, modules))
        self._idle_owner: type | None = None

    def fork_template(self) -> None:
        if self._options.settings.warm_start:
            with task.inherited_by_forks(self._config):
                self._pool.fork_templates([self.device], harmless_threads(self._config))

    def notes(self) -> list[str]:
        notes = pools.closing_notes(self._pool, self._choice)
        if len(self._options.devices) > 1:
            notes.append(f"tests of other harnesses ran on {self.device.name} alone, the first device named")
        return notes

    def run_for_torch(self, launch: "Launch") -> None:
        from rankwise._torch.harness.cases import ContinuousTest

        self.run(
            launch.test,
            launch.size,
            timeout=launch.timeout,
            environment=launch.environment,
            reuse=isinstance(launch.test, ContinuousTest),
            may_crash=launch.may_crash,
            first_rank_status=launch.first_rank_status,
        )

    def run(
        self,
        body: task.Body,
        size: object,
        *,
        timeout: float | None,
        environment: Mapping[str, str] | None = None,
        has_torchrun_variables: bool = False,
        init: bool = False,
        backend: str | None = None,
        reuse: bool = False,
        may_crash: bool = False,
        first_rank_status: int | None = None,
    ) -> None:
        """Returns only if the body has run on every rank and nothing failed."""
        __tracebackhide__ = True
        environment = dict(os.environ) if environment is None else environment
        job = Job(
            task.BodyTask.of(
                body, self.budget, environment, has_torchrun_variables, self._coverage.settings()
            ),
            self.device,
            check_world_size(size),
            backend=backend if init else None,
            init=init,
            timeout=self._timeout(timeout),
            sanitize=self._options.settings.sanitize,
            ignore=self._options.ignore,
            reuse=reuse,
            may_crash=may_crash,
        )
        result = self._run(job, body.owner)
        verdict = judge(result)
        if not verdict.failed and verdict.skip is None:
            result.findings += _omissions(result, first_rank_status)
            verdict = judge(result)
        self.outcomes.append(to_outcome(body.name, job, result, verdict))
        _raise_unless_passed(verdict)

    def dismiss_idle_ranks(self, unless_of: type | None = None) -> None:
        if self._idle_owner is not unless_of:
            self._pool.dismiss_idle_ranks()
            self._idle_owner = None

    def finish(self, session: pytest.Session) -> None:
        pools.dismiss_idle_ranks(self._pool, session)

    def close(self) -> None:
        self._pool.close()
        self._coverage.hand_over()

    def _run(self, job: Job, owner: type) -> Result:
        if job.init:
            try:
                check_room(self.device, job.size)
            except DeviceUnavailable as lack:
                raise unittest.SkipTest(str(lack)) from None
        if job.reuse:
            self.dismiss_idle_ranks(unless_of=owner)
            self._idle_owner = owner
        try:
            result = self._pool.run(job, pools.echo, keep_devices=job.reuse)
        except (TemplateError, OSError) as error:
            raise pytest.fail.Exception(f"the ranks could not be started: {error}", pytrace=False) from None
        self._coverage.add(result)
        return result

    def _timeout(self, of_harness: object) -> float:
        """The harness's limit stands unless the project has set one."""
        if of_harness is not None and not (isinstance(of_harness, int | float) and of_harness >= 0):
            raise UsageError(f"the harness's time-out must be a number of seconds, not {of_harness!r}")
        of_project = self._options.settings.timeout
        chosen = of_project if of_harness is None or of_project != Settings().timeout else of_harness
        return min(filter(None, (chosen, self.outer_timeout)), default=0)


def _omissions(result: Result, first_rank_status: int | None) -> list[Finding]:
    """What is still wrong when no rank has failed."""
    if absent := tuple(state.rank for state in result.ranks if not state.values(task.BEGAN)):
        message = f"{name_ranks(absent)} ended before the test began"
        return [Finding(code="missing-rank", message=message, ranks=absent)]
    first = result.ranks[0]
    status = next(iter(first.values(task.EXITED)), first.exit_status)
    if first_rank_status not in (None, status):
        message = f"rank 0 exited with status {status}, and the test expects {first_rank_status}"
        return [Finding(code="rank-crashed", message=message, ranks=(0,))]
    return []


def _raise_unless_passed(verdict: Verdict) -> None:
    __tracebackhide__ = True
    if verdict.failed:
        raise FindingError(*(finding for finding in verdict.findings if finding.severity == "error"))
    if verdict.skip is not None and verdict.skip.is_expected_failure:
        pytest.xfail(verdict.skip.reason)
    if verdict.skip is not None:
        raise unittest.SkipTest(verdict.skip.reason)
