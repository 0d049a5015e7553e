"""The options and the report that the commands which run a program share."""

import signal
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

from rankwise.cli.output import Output, json_option, strict_option
from rankwise.config.settings import load_project
from rankwise.devices.device import Device
from rankwise.dry.plan import DryRun
from rankwise.launch.process.program import Program
from rankwise.records.ignoring import ignore_rules, under_settings
from rankwise.records.record_file import write_record
from rankwise.records.run import Run
from rankwise.session.device_choice import AUTO, Choice, device_names, one_device_name
from rankwise.session.drivers.ending import SIGNAL_STATUS, Ending
from rankwise.session.environment import describe_environment
from rankwise.session.job import Job
from rankwise.support.files import reserve
from rankwise.support.text import as_plain_text

Command = Callable[..., int]

_OPTIONS = (
    click.option(
        "--device",
        help="cpu, virtual, virtual-cuda, virtual-xpu, or an accelerator such as cuda. [default: auto]",
    ),
    click.option("--timeout", type=click.FloatRange(min=0), default=0, help="Stop after this many seconds."),
    click.option("--sanitize/--no-sanitize", default=None, help="Check communication. [default: on]"),
    click.option("--ignore", multiple=True, metavar="CODE[:PACKAGE]", help="Switch a finding code off."),
    click.option(
        "--record", type=click.Path(dir_okay=False, path_type=Path), help="Write the run record here."
    ),
    click.option("--track-memory", is_flag=True, help="Record every allocation, to find leaks."),
    strict_option,
    json_option,
)


def program_options(command: Command) -> Command:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


class Request:
    """Those options, laid over the project's settings, which are in force until the command ends."""

    def __init__(self, given: dict[str, Any]) -> None:
        self.settings = settings = load_project(Path.cwd()).settings
        self.output: Output = given["output"]
        self.timeout: float = given["timeout"]
        self.track_memory: bool = given["track_memory"]
        self.strict: bool = given["strict"] or settings.strict
        self.sanitize: bool = settings.sanitize if given["sanitize"] is None else given["sanitize"]
        rules = [rule for listed in given["ignore"] for rule in listed.split(",")]
        self.ignore = ignore_rules([*settings.ignore, *rules])
        self.device = device_names(settings.device or AUTO)[0]
        if given["device"] is not None:
            self.device = one_device_name(given["device"])
        self._record: Path | None = given["record"]
        self._environment = describe_environment(["rankwise", *sys.argv[1:]])
        click.get_current_context().with_resource(under_settings(settings.packages, self.ignore))

    @property
    def is_device_named(self) -> bool:
        return self.device != AUTO

    def reserve_files(self) -> None:
        self.output.check_writable()
        if self._record:
            reserve(self._record)

    def announce(self, choice: Choice) -> None:
        if choice.reason:
            click.echo(f"rankwise: using {choice}", err=True)

    def job(self, program: Program, device: Device, size: int, dry: DryRun | None = None) -> Job:
        from rankwise.session.rank.script import ScriptTask

        return Job(
            ScriptTask(program),
            device,
            size,
            init=False,
            timeout=self.timeout,
            sanitize=self.sanitize,
            ignore=self.ignore,
            track_memory=self.track_memory,
            is_script=True,
            strict=self.strict,
            is_device_named=self.is_device_named or dry is not None,
            dry=dry,
        )

    def report(self, ending: Ending, remarks: Iterable[str] = (), /, **own_fields: object) -> int:
        """Returns the exit status. `remarks` follow the findings, and `own_fields` are added to the JSON."""
        outcome, status = ending.outcome, ending.exit_status
        if ending.reported_on:
            verdict = "failed" if status else "passed"
            click.echo(f"rankwise: the run {verdict}; its report is on {ending.reported_on}", err=True)
        elif status > SIGNAL_STATUS:
            click.echo(f"rankwise: interrupted by {signal.Signals(status - SIGNAL_STATUS).name}", err=True)
        if outcome is None:
            return status
        for finding in () if ending.reported_on else outcome.findings:
            self.output.show(finding, on_stderr=True)
        for remark in remarks:
            click.echo(f"rankwise: {as_plain_text(remark)}", err=True)
        fields: dict[str, object] = {
            "status": outcome.status,
            "device": outcome.device,
            "ranks": outcome.ranks,
        }
        if ending.checked is not None:
            self.output.show_checked(ending.checked)
            fields["checked"] = ending.checked.as_json()
        self.output.write_json(outcome.findings, **fields, **own_fields)
        if self._record:
            write_record(
                self._record, Run(environment=self._environment, outcomes=[outcome], exit_status=status)
            )
        return status
