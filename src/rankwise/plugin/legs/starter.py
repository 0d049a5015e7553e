"""The part that runs in the pytest that the user started."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import pytest
from msgspec.structs import replace

from rankwise.plugin import internals
from rankwise.plugin.details import Details, get_details, set_details
from rankwise.plugin.legs.messages import (
    Began,
    Collected,
    Ended,
    Finished,
    Message,
    Reported,
    Stopped,
    Warned,
    decode,
)
from rankwise.plugin.options import Options
from rankwise.plugin.parent.reports import replay_warning
from rankwise.plugin.state import COLLECTED_IN_LEGS
from rankwise.session.device_choice import AUTO, Choice, choose
from rankwise.support.errors import UsageError

_LOOK_EVERY_SECONDS = 0.05
_SECONDS_TO_END = 10
_ORDINARY_ENDINGS = (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)


class Starter:
    def __init__(self, config: pytest.Config, options: Options) -> None:
        if options.torchrun or config.getoption("usepdb", False) or config.getoption("trace", False):
            raise UsageError(
                f"{', '.join(options.devices)} each need a pytest process of their own, "
                "which cannot be under torchrun or a debugger; name one device"
            )
        self._config = config
        self._choices = {
            name: choose(name, 2 if name == AUTO else 1, options.settings) for name in options.devices
        }
        config.stash[COLLECTED_IN_LEGS] = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> bool:
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        with tempfile.TemporaryDirectory(prefix="rankwise-") as folder:
            for number, (device, choice) in enumerate(self._choices.items()):
                leg = _Leg(session, device, choice, len(self._choices) - number)
                leg.run(Path(folder, f"messages-{number}"))
                if session.shouldfail:
                    raise session.Failed(session.shouldfail)
                if session.shouldstop:
                    raise session.Interrupted(session.shouldstop)
        session.testscollected = len(self._config.stash[COLLECTED_IN_LEGS])
        return True


class _Leg:
    def __init__(self, session: pytest.Session, device: str, choice: Choice, legs_left: int) -> None:
        self._session = session
        self._config = session.config
        self._device = device
        self._notes = (f"using {choice}",) if choice.reason else ()
        self._legs_left = legs_left
        self._has_collected = self._has_finished = False
        self._running: dict[str, Began] = {}
        self._reasons: list[str] = []

    def run(self, messages: Path) -> None:
        failed_before = self._session.testsfailed
        messages.touch()
        process = subprocess.Popen(self._command(messages), cwd=self._config.invocation_params.dir)
        try:
            for line in _lines(messages, process):
                self._take(decode(line))
        finally:
            _end(process)
        status = process.returncode
        has_failed_tests = (
            status == pytest.ExitCode.TESTS_FAILED and self._session.testsfailed > failed_before
        )
        is_at_limit = status == pytest.ExitCode.INTERRUPTED and bool(self._session.shouldfail)  # Under xdist.
        if is_at_limit and not self._running:
            return
        is_ordinary = self._has_finished and (status in _ORDINARY_ENDINGS or has_failed_tests)
        if self._running or self._reasons or not is_ordinary:
            self._report_bad_ending(status)

    def _command(self, messages: Path) -> list[str]:
        config = self._config
        own = [f"--rankwise-leg={self._device}", f"--rankwise-leg-messages={messages}"]
        # A module that cannot be imported on one device is a difference like any other.
        own.append("--continue-on-collection-errors")
        if limit := config.getoption("maxfail"):
            own.append(f"--maxfail={limit - self._session.testsfailed}")
        if config.pluginmanager.hasplugin("_cov"):  # This process reports on the sum.
            own += ["--cov-append", "--cov-fail-under=0"]
        for plugin in config.invocation_params.plugins or ():
            own += ["-p", plugin] if isinstance(plugin, str) else []
        given = list(config.invocation_params.args)
        place = [*given, "--"].index("--")
        # `python -m pytest` would put the current folder on the path even if the user's command did not.
        path = f"import sys; sys.path[:] = {sys.path!r}"
        start = f"{path}; import pytest; sys.exit(pytest.main())"
        return [sys.executable, "-c", start, *given[:place], *own, *given[place:]]

    def _take(self, message: Message) -> None:
        hooks = self._config.hook
        match message:
            case Collected(tests) if not self._has_collected:
                self._has_collected = True
                collected = self._config.stash[COLLECTED_IN_LEGS]
                # For pytest's percentages. The later legs will have about as many.
                self._session.testscollected = len(collected) + len(tests) * self._legs_left
                collected += tests
            case Began(test, location):
                self._running[test] = message
                hooks.pytest_runtest_logstart(nodeid=test, location=location)
            case Reported(fields):
                report = hooks.pytest_report_from_serializable(config=self._config, data=fields)
                internals.restore_report(report, fields)
                self._pass_on(report)
            case Ended(test, location):
                self._running.pop(test, None)
                hooks.pytest_runtest_logfinish(nodeid=test, location=location)
            case Warned(test, warning):
                replay_warning(hooks, test, warning)
            case Stopped(reason):
                self._reasons.append(reason)
            case Finished():
                self._has_finished = True

    def _pass_on(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        details = get_details(report) or Details()
        notes = (*self._notes, *details.notes)
        set_details(report, replace(details, device=details.device or self._device, notes=notes))
        if isinstance(report, pytest.CollectReport):
            self._config.hook.pytest_collectreport(report=report)
        else:
            self._config.hook.pytest_runtest_logreport(report=report)

    def _report_bad_ending(self, status: int) -> None:
        ending = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
        text = "\n".join([*self._reasons, f"pytest on {self._device} {ending}"])
        for began in self._running.values():
            self._pass_on(pytest.TestReport(began.test, began.location, {}, "failed", text, "call"))
            self._pass_on(pytest.TestReport(began.test, began.location, {}, "passed", None, "teardown"))
        if not self._running:
            self._pass_on(pytest.CollectReport("", "failed", text, []))


def _lines(path: Path, writer: "subprocess.Popen[bytes]") -> Iterator[bytes]:
    """A file and not a pipe, which a process that a test leaves behind could hold open."""
    with path.open("rb") as file:
        line = b""
        while True:
            has_ended = writer.poll() is not None
            line += file.readline()
            if line.endswith(b"\n"):
                yield line
                line = b""
            elif has_ended:
                return
            else:
                time.sleep(_LOOK_EVERY_SECONDS)


def _end(process: "subprocess.Popen[bytes]") -> None:
    """After Ctrl-C, the leg has had the signal too, and is tidying up."""
    try:
        process.wait(_SECONDS_TO_END)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
