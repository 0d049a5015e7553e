"""`rankwise run`."""

import signal
import sys
from pathlib import Path
from typing import Any

import click

from rankwise.cli.machine_options import machine_options
from rankwise.cli.output import Output, json_option, strict_option
from rankwise.config.settings import Settings, load_project
from rankwise.launch.process.program import Program
from rankwise.records.ignoring import ignore_rules, under_settings
from rankwise.records.record_file import write_record
from rankwise.records.run import Run
from rankwise.session.device_choice import AUTO, Choice, choose, device_names, one_device_name
from rankwise.session.drivers.signals import SIGNAL_STATUS
from rankwise.session.drivers.templates import Templates
from rankwise.session.environment import describe_environment
from rankwise.session.job import Job, check_world_size
from rankwise.session.machines.rendezvous import Rendezvous
from rankwise.support.files import reserve

_EVERY_DEVICE = ("auto", "gpu")


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "-n",
    "--nproc-per-node",
    "--nproc_per_node",
    "ranks",
    default="2",
    metavar="N",
    help="The number of ranks, or auto for one on each device. [default: 2]",
)
@click.option("--device", help="cpu, virtual, or an accelerator such as cuda. [default: auto]")
@click.option("-m", "--module", "is_module", is_flag=True, help="Run SCRIPT as a module, like python -m.")
@click.option("--timeout", type=click.FloatRange(min=0), default=0, help="Stop after this many seconds.")
@click.option("--sanitize/--no-sanitize", default=None, help="Check communication. [default: on]")
@click.option("--ignore", multiple=True, metavar="CODE[:PACKAGE]", help="Switch a finding code off.")
@click.option("--track-memory", is_flag=True, help="Record every allocation, to find leaks.")
@click.option("--record", type=click.Path(dir_okay=False, path_type=Path), help="Write the run record here.")
@strict_option
@json_option
@machine_options
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def command(
    ranks: str,
    device: str | None,
    is_module: bool,
    timeout: float,
    sanitize: bool | None,
    ignore: tuple[str, ...],
    track_memory: bool,
    record: Path | None,
    strict: bool,
    output: Output,
    script: str,
    arguments: tuple[str, ...],
    **machine_flags: Any,
) -> int:
    """Run a script on several ranks, as torchrun does, and say why it failed."""
    settings = load_project(Path.cwd()).settings
    ignored = ignore_rules([*settings.ignore, *(code for codes in ignore for code in codes.split(","))])
    click.get_current_context().with_resource(under_settings(settings.packages, ignored))
    program = Program(script, arguments, is_module)
    program.check_exists()
    rendezvous = Rendezvous.from_flags(**machine_flags)
    output.check_writable()
    if record:
        reserve(record)
    name = one_device_name(device) if device is not None else device_names(settings.device or AUTO)[0]
    templates = Templates()
    click.get_current_context().call_on_close(templates.close)
    if ranks != "1":
        # Forks of one interpreter hash strings alike, which would hide a loop over a set.
        templates.start_extra()
    size, choice = _fit(ranks, name, settings)
    if choice.reason:
        click.echo(f"rankwise: using {choice}", err=True)

    from rankwise.session.drivers.scripts import launch
    from rankwise.session.rank.script import ScriptTask

    job = Job(
        ScriptTask(program),
        choice.device,
        size,
        init=False,
        timeout=timeout,
        sanitize=settings.sanitize if sanitize is None else sanitize,
        ignore=ignored,
        track_memory=track_memory,
        is_script=True,
        strict=strict or settings.strict,
        is_device_named=name != AUTO,
    )
    environment = describe_environment(["rankwise", *sys.argv[1:]])
    outcome, status, reported_on, checked = launch(
        script, job, output.echo_ranks, rendezvous, settings, templates
    )
    if reported_on:
        click.echo(
            f"rankwise: the run {'failed' if status else 'passed'}; its report is on {reported_on}", err=True
        )
    elif status > SIGNAL_STATUS:
        click.echo(f"rankwise: interrupted by {signal.Signals(status - SIGNAL_STATUS).name}", err=True)
    if outcome is None:
        return status
    for finding in () if reported_on else outcome.findings:
        output.show(finding, on_stderr=True)
    fields: dict[str, object] = {"status": outcome.status, "device": outcome.device, "ranks": outcome.ranks}
    if checked is not None:
        output.show_checked(checked)
        fields["checked"] = checked.as_json()
    output.write_json(outcome.findings, **fields)
    if record:
        write_record(record, Run(environment=environment, outcomes=[outcome], exit_status=status))
    return status


def _fit(ranks: str, device: str, settings: Settings) -> tuple[int, Choice]:
    if ranks.lower() in _EVERY_DEVICE:
        choice = choose(device, 1, settings)
        return choice.device.count, choice
    size = check_world_size(int(ranks) if ranks.strip().isdecimal() and len(ranks) < 100 else ranks)
    return size, choose(device, size, settings)
