"""`rankwise exec`."""

import sys
import uuid
from pathlib import Path
from typing import Any

import click

from rankwise.cli.program_options import Request, program_options
from rankwise.instruments.scope import Scope, codes_off
from rankwise.records.finding import Finding
from rankwise.session.device_choice import choose
from rankwise.session.drivers.commands import Execution, execute
from rankwise.support.files import reserve
from rankwise.support.frames import own_packages
from rankwise.support.text import as_plain_text


@click.command(context_settings={"allow_interspersed_args": False})
@program_options
@click.option("-m", "--module", "is_module", is_flag=True, help="Run COMMAND as a module, like python -m.")
@click.option(
    "--events",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Keep each rank's event log here, for rankwise triage.",
)
@click.argument("arguments", metavar="-- COMMAND...", nargs=-1, required=True, type=click.UNPROCESSED)
def command(is_module: bool, events: Path | None, arguments: tuple[str, ...], **given: Any) -> int:
    """Run any command, with the device and the checks in every Python process beneath it."""
    request = Request(given)
    request.reserve_files()
    if events is not None:
        reserve(events / f".trial-{uuid.uuid4().hex}")  # Other machines may share the folder.

    def choose_scope() -> Scope:
        choice = choose(request.device, 1, request.settings)
        request.announce(choice)
        return Scope(
            choice.device,
            1,
            codes_off(request.ignore, sanitize=request.sanitize),
            packages=own_packages(),
            tracks_memory=request.track_memory,
        )

    execution = Execution(
        [sys.executable, "-m", *arguments] if is_module else arguments,
        request.timeout,
        stdout=2 if request.output.words_to_stderr else 1,
        events=events,
        strict=request.strict,
        is_device_named=request.is_device_named,
        tell=_tell,
    )
    return request.report(execute(execution, choose_scope))


def _tell(finding: Finding) -> None:
    click.echo(f"rankwise: found {as_plain_text(finding.headline)}; the report follows at the end", err=True)
