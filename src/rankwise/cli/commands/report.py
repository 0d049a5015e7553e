"""`rankwise report`: a run as one offline page, and as Markdown for CI."""

from pathlib import Path

import click

from rankwise.cli.output import Output, json_option
from rankwise.cli.triage_options import (
    base_option,
    device_option,
    installed_torch,
    ledger_option,
    open_ledger,
)
from rankwise.report import markdown
from rankwise.report.run_page import render_run
from rankwise.report.words import verdict_of
from rankwise.support.files import write_atomically
from rankwise.triage.judging import Context
from rankwise.triage.readers import read_results
from rankwise.triage.summary import findings_of, json_fields_of, outcomes_of, triage

_DEFAULT_PAGE = Path("rankwise-report.html")
_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command()
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@click.option("-o", "--html", "--output", "page", type=_FILE, help=f"The page. Default: {_DEFAULT_PAGE}.")
@click.option("--markdown", "summary", type=_FILE, help="Write a summary; then the page only with --html.")
@base_option
@ledger_option
@device_option
@json_option
def command(
    files: tuple[str, ...],
    page: Path | None,
    summary: Path | None,
    base_files: tuple[str, ...],
    ledger_path: Path | None,
    device: str,
    output: Output,
) -> int:
    """Show run records, JUnit XML or logs as one offline page. The exit status is that of `triage`."""
    base = read_results(base_files)
    context = Context(ledger=open_ledger(ledger_path), base=base, device=device, torch=installed_torch())
    inputs = read_results(files)
    found = triage(inputs, context)
    if summary:
        write_atomically(summary, markdown.summary(found).encode())
        output.say(f"wrote {summary}")
    if page or not summary:
        outcomes = [outcome for results in inputs for outcome in outcomes_of(results)]
        write_atomically(page or _DEFAULT_PAGE, render_run(found, outcomes, inputs[0].environment))
        output.say(f"wrote {page or _DEFAULT_PAGE}")
    output.say(verdict_of(found))
    output.write_json(findings_of(found), **json_fields_of(found))
    return int(found.is_red)
