"""`rankwise exec`."""

import signal
import sys
from pathlib import Path

import click

from rankwise.cli.output import Output, json_option
from rankwise.config.settings import load_project
from rankwise.instruments.scope import Scope, codes_off
from rankwise.records.finding import Finding
from rankwise.records.ignoring import ignore_rules, under_settings
from rankwise.records.record_file import write_record
from rankwise.records.run import Run
from rankwise.session.device_choice import AUTO, choose, device_names, one_device_name
from rankwise.session.drivers.commands import Execution, execute
from rankwise.session.drivers.signals import SIGNAL_STATUS
from rankwise.session.environment import describe_environment
from rankwise.support.files import reserve
from rankwise.support.frames import own_packages
from rankwise.support.text import as_plain_text


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--device", help="cpu, virtual, virtual-cuda, or an accelerator such as cuda. [default: auto]")
@click.option("-m", "--module", "is_module", is_flag=True, help="Run COMMAND as a module, like python -m.")
@click.option("--timeout", type=click.FloatRange(min=0), default=0, help="Stop after this many seconds.")
@click.option("--sanitize/--no-sanitize", default=None, help="Check communication. [default: on]")
@click.option("--ignore", multiple=True, metavar="CODE[:PACKAGE]", help="Switch a finding code off.")
@click.option("--record", type=click.Path(dir_okay=False, path_type=Path), help="Write the run record here.")
@json_option
@click.argument("arguments", metavar="-- COMMAND...", nargs=-1, required=True, type=click.UNPROCESSED)
def command(
    device: str | None,
    is_module: bool,
    timeout: float,
    sanitize: bool | None,
    ignore: tuple[str, ...],
    record: Path | None,
    output: Output,
    arguments: tuple[str, ...],
) -> int:
    """Run any command, with the device and the checks in every Python process beneath it."""
    settings = load_project(Path.cwd()).settings
    ignored = ignore_rules([*settings.ignore, *(code for codes in ignore for code in codes.split(","))])
    ignored = codes_off(ignored, sanitize=settings.sanitize if sanitize is None else sanitize)
    click.get_current_context().with_resource(under_settings(settings.packages, ignored))
    output.check_writable()
    if record:
        reserve(record)
    name = one_device_name(device) if device is not None else device_names(settings.device or AUTO)[0]

    def choose_scope() -> Scope:
        choice = choose(name, 1, settings)
        if choice.reason:
            click.echo(f"rankwise: using {choice}", err=True)
        return Scope(choice.device, 1, ignored, packages=own_packages())

    execution = Execution(
        [sys.executable, "-m", *arguments] if is_module else arguments,
        timeout,
        stdout=2 if output.words_to_stderr else 1,
        tell=_tell,
    )
    environment = describe_environment(["rankwise", *sys.argv[1:]])
    outcome, status = execute(execution, choose_scope)
    if status > SIGNAL_STATUS:
        click.echo(f"rankwise: interrupted by {signal.Signals(status - SIGNAL_STATUS).name}", err=True)
    for finding in outcome.findings:
        output.show(finding, on_stderr=True)
    output.write_json(outcome.findings, status=outcome.status, device=outcome.device, ranks=outcome.ranks)
    if record:
        write_record(record, Run(environment=environment, outcomes=[outcome], exit_status=status))
    return status


def _tell(finding: Finding) -> None:
    click.echo(f"rankwise: found {as_plain_text(finding.headline)}; the report follows at the end", err=True)
