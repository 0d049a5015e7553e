"""`rankwise exec`: runs any command, and oversees the processes beneath it."""

import contextlib
import os
import shlex
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from rankwise.instruments.evidence import NOTHING_CHECKED
from rankwise.instruments.scope import Scope
from rankwise.launch import WATCH_VARIABLE
from rankwise.launch.guardian import GuardedCommand
from rankwise.records.finding import Finding, has_error
from rankwise.session import event_log
from rankwise.session.drivers import canary
from rankwise.session.drivers.conclusion import conclude_watched
from rankwise.session.drivers.ending import SIGNAL_STATUS, Ending
from rankwise.session.drivers.signals import forwarding_signals
from rankwise.session.supervisor.blame import describe_status, fold, timeout_finding
from rankwise.session.supervisor.outcomes import outcome_of_findings
from rankwise.session.supervisor.overseer.archive import Archive
from rankwise.session.supervisor.overseer.live import Overseer
from rankwise.session.supervisor.overseer.worlds import Member, Tidings
from rankwise.session.terms import Terms

_TICK_SECONDS = 0.02
_CALM_TICK_SECONDS = 0.1
_CALM_AFTER_SECONDS = 2
_LINGER_SECONDS = 10
"""For ranks that outlast the command, as those that a script started in the background may."""


class Execution(NamedTuple):
    arguments: Sequence[str]
    timeout: float = 0
    stdout: int = 1
    events: Path | None = None
    """Where the event logs are stored."""
    strict: bool = False
    is_device_named: bool = False
    tell: Callable[[Finding], None] = lambda _finding: None
    """Hears of an error as soon as it is found, since the command may go on for long."""


def execute(execution: Execution, choose_scope: Callable[[], Scope]) -> Ending:
    """Choosing a device imports torch, so the command starts meanwhile.

    Its processes wait for the choice when they have imported torch themselves.
    """
    began = time.monotonic()
    folder = Path(tempfile.mkdtemp(prefix="rankwise-"))
    environment = {**os.environ, WATCH_VARIABLE: str(folder)}
    command = GuardedCommand(execution.arguments, environment, stdout=execution.stdout, scratch=folder)
    with contextlib.closing(command), contextlib.closing(Overseer(folder, execution.events)) as overseer:
        watch = _Watch(execution, command, overseer)
        with forwarding_signals(watch.pass_on) as received:
            scope = choose_scope()
            canary.prove(scope)
            overseer.begin(Terms(scope))
            watch.until_the_end()
    findings = watch.findings(is_interrupted=bool(received))
    if execution.events is not None:
        _store_commands_end(execution.events, execution, scope, command.guardian, findings)
    checked, supervised = watch.tidings.checked, watch.tidings.supervised
    has_no_ranks = checked.ranks + supervised.ranks == 0
    if has_no_ranks and not has_error(findings) and NOTHING_CHECKED not in scope.ignored:
        findings.append(_nothing_ran(overseer.processes))
    findings, checked = conclude_watched(
        scope, findings, checked, strict=execution.strict, is_device_named=execution.is_device_named
    )
    checked += supervised
    name = shlex.join(execution.arguments)
    outcome = outcome_of_findings(name, scope.device.name, findings, watch.tidings.attachments)
    outcome = replace(outcome, duration=time.monotonic() - began)
    if received:
        return Ending(replace(outcome, status="failed"), SIGNAL_STATUS + received[0], checked=checked)
    return Ending(outcome, int(outcome.status != "passed"), checked=checked)


class _Watch:
    def __init__(self, execution: Execution, command: GuardedCommand, overseer: Overseer) -> None:
        self.tidings = Tidings()
        self._execution = execution
        self._command = command
        self._overseer = overseer
        self._is_killed = False

    def until_the_end(self) -> None:
        began = time.monotonic()
        timeout = self._execution.timeout
        while self._command.status is None and not self._is_killed:
            waited = time.monotonic() - began
            if timeout and waited > timeout:
                self._time_out(
                    self._ranks() or self._overseer.members, f"did not finish within {timeout:g} s"
                )
                break
            self._command.wait(_CALM_TICK_SECONDS if waited > _CALM_AFTER_SECONDS else _TICK_SECONDS)
            self._look()
        if self._command.status == 0:
            self._wait_for_ranks()
        self._overseer.expect_deaths()
        self._look(is_last=True)

    def pass_on(self, number: int) -> None:
        self._overseer.expect_deaths()
        self._is_killed = number == signal.SIGKILL
        if number != signal.SIGINT or not _is_in_the_foreground():
            self._command.signal(number)

    def findings(self, *, is_interrupted: bool) -> list[Finding]:
        findings, casualties = fold(self.tidings.findings), fold(self.tidings.casualties)
        status = self._command.status
        if status == 0:
            casualties = [_survived(casualty) for casualty in casualties]
        findings = [*findings, *casualties]
        if status != 0 and not has_error(findings) and not is_interrupted:
            findings.append(self._command_failed(status or 0))
        return sorted(findings, key=lambda finding: finding.severity != "error")

    def _look(self, *, is_last: bool = False) -> None:
        tidings = self._overseer.poll([self._command.guardian], is_last=is_last)
        if not has_error(self.tidings.findings) and has_error(tidings.findings):
            self._execution.tell(next(one for one in tidings.findings if one.severity == "error"))
        self.tidings.add(tidings)

    def _ranks(self) -> list[Member]:
        return [one for one in self._overseer.members if one.world is not None and one.state.is_busy]

    def _wait_for_ranks(self) -> None:
        deadline = time.monotonic() + _LINGER_SECONDS
        while self._ranks() and not self._is_killed:
            if time.monotonic() > deadline:
                self._time_out(
                    self._ranks(), f"did not finish within {_LINGER_SECONDS} s of the command's end"
                )
                return
            time.sleep(_TICK_SECONDS)
            self._look()

    def _time_out(self, late: list[Member], what: str) -> None:
        self._overseer.stop(late)
        if late:
            self.tidings.findings.append(timeout_finding([member.state for member in late], what))
        else:
            self.tidings.findings.append(Finding(code="timeout", message=f"the command {what}"))

    def _command_failed(self, status: int) -> Finding:
        return Finding(
            code="command-failed",
            message=f"{self._execution.arguments[0]} {describe_status(status)}",
            hint="no watched process raised an error or died before its code had ended, "
            "so the reason is in the command's own output.",
        )


def _store_commands_end(
    folder: Path, execution: Execution, scope: Scope, guardian: int, findings: list[Finding]
) -> None:
    """No rank's log need show that the command failed, and `triage` would then pass the job."""
    program = shlex.join(execution.arguments)
    hello = event_log.Hello(pid=guardian, machine=socket.gethostname(), program=program, rank=0)
    own = [finding for finding in findings if finding.code in ("command-failed", "timeout")]
    Archive(folder, scope, hello).add([event_log.encode(event_log.Found(finding)) for finding in own])


def _nothing_ran(processes: int) -> Finding:
    message = "no process beneath the command made a process group or used the device"
    if processes == 0:
        message = "no watched process beneath the command imported torch"
    hint = f"check that the command reaches its training code. If this is meant, ignore {NOTHING_CHECKED}."
    return Finding(code=NOTHING_CHECKED, severity="warning", message=message, hint=hint)


def _survived(casualty: Finding) -> Finding:
    return replace(
        casualty,
        severity="warning",
        hint="the command exited with status 0 all the same. Check that it expected this.",
    )


def _is_in_the_foreground() -> bool:
    """The terminal then sends Ctrl-C to the command too, which would take ours for a second one."""
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
