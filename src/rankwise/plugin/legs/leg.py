"""The part that runs in a leg: it keeps its own device's tests, and sends their reports on."""

import os
import warnings
from collections.abc import Generator, Sequence
from pathlib import Path

import pytest

from rankwise.launch.family import end_with_parent
from rankwise.plugin import internals
from rankwise.plugin.legs.messages import (
    Began,
    Collected,
    Ended,
    Finished,
    Message,
    Reported,
    Stopped,
    Warned,
    encode,
)
from rankwise.plugin.options import Options
from rankwise.plugin.rank.protocol import warning_fields
from rankwise.plugin.variants import LEG


class Selector:
    def __init__(self, options: Options) -> None:
        self._devices = options.all_devices
        self._own = options.devices[0]

    # Outermost, because `--lf` runs everything if it sees none of the tests that failed.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        yield
        items[:] = [item for item in items if self._leg_of(item) == self._own]

    def _leg_of(self, item: pytest.Item) -> str:
        """The first leg also takes what belongs to none, such as a doctest."""
        device = item.stash.get(LEG, "")
        return device if device in self._devices else self._devices[0]


class Sender:
    def __init__(self, config: pytest.Config) -> None:
        end_with_parent()
        self._config = config
        self._pid = os.getpid()
        self._file = Path(config.getoption("rankwise_leg_messages")).open("ab", buffering=0)  # noqa: SIM115
        config.add_cleanup(self._file.close)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        internals.silence_terminal(self._config)
        internals.switch_off_junit(self._config)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._send_report(report)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._send(Collected([item.nodeid for item in session.items]))

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self._send(Collected(list(ids)))

    def pytest_runtest_logstart(self, nodeid: str, location: tuple[str, int | None, str]) -> None:
        self._send(Began(nodeid, location))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._send_report(report)

    def pytest_runtest_logfinish(self, nodeid: str, location: tuple[str, int | None, str]) -> None:
        self._send(Ended(nodeid, location))

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, nodeid: str) -> None:
        self._send(Warned(nodeid, warning_fields(warning_message)))

    def pytest_internalerror(self, excrepr: object) -> None:
        self._send(Stopped(str(excrepr)))

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        if excinfo.type is not pytest.Session.Failed:
            self._send(Stopped(excinfo.exconly()))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        limit = self._config.getoption("maxfail")
        if session.shouldfail and not (limit and session.testsfailed >= limit):
            self._send(Stopped(str(session.shouldfail)))
        self._send(Finished())

    def _send_report(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        fields = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        fields.pop("node", None)  # xdist's worker.
        self._send(Reported(fields))

    def _send(self, message: Message) -> None:
        if os.getpid() == self._pid:  # A rank is a fork of this process, with its plugins.
            self._file.write(encode(message))
