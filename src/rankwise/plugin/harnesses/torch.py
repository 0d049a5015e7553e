"""Tests of torch's `MultiProcessTestCase` and `MultiProcContinuousTest`, and of the classes built on them.

What is private to torch is in `rankwise._torch.harness`.
"""

import functools
from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest

from rankwise._torch.harness import adapting, names
from rankwise.plugin.harnesses.launcher import Launcher

if TYPE_CHECKING:
    from rankwise._torch.harness.cases import Launch


class TorchAdapter:
    def __init__(self, config: pytest.Config, launcher: Launcher) -> None:
        self._launcher = launcher
        patches = pytest.MonkeyPatch()
        config.add_cleanup(patches.undo)
        assign = functools.partial(patches.setattr, raising=False)
        config.add_cleanup(adapting.adapt_on_import(launcher.device_if_available, assign, self._start_ranks))

    def needs_ranks(self, item: pytest.Item) -> bool:
        owner = getattr(item, "cls", None)
        return owner is not None and names.is_test_class(owner)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        is_pending = hasattr(getattr(item, "instance", None), names.PENDING)
        if report.when == "call" and report.passed and is_pending:
            report.outcome = "failed"
            report.longrepr = "the test asked for processes and never waited for them"
        return report

    def _start_ranks(self, launch: "Launch") -> None:
        with self._launcher.launching():
            self._launcher.run(
                launch.test,
                launch.size,
                timeout=launch.timeout,
                environment=launch.environment,
                reuse=launch.reuse,
                may_crash=launch.may_crash,
                first_rank_status=launch.first_rank_status,
            )
