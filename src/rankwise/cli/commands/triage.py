"""`rankwise triage`: groups failures by cause and says which are new."""

from collections.abc import Iterator
from pathlib import Path

import click
from msgspec.structs import replace

from rankwise.cli.output import Output, json_option
from rankwise.cli.triage_options import (
    base_option,
    device_option,
    installed_torch,
    ledger_option,
    open_ledger,
)
from rankwise.records.finding import Finding
from rankwise.records.group import Triage
from rankwise.report import markdown
from rankwise.report.words import (
    DEVICE_LIMITS,
    difference_paragraphs,
    differences_heading,
    group_lines,
    in_reading_order,
    paragraph,
    skips_line,
    verdict_of,
)
from rankwise.support.files import write_atomically
from rankwise.support.text import count_of
from rankwise.triage.judging import Context
from rankwise.triage.readers import read_results
from rankwise.triage.readers.record import add_run
from rankwise.triage.results import Results
from rankwise.triage.summary import findings_of, json_fields_of, triage

_MAX_GROUPS_SHOWN = 50
_MAX_SKIPS_SHOWN = 10


@click.command()
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@base_option
@ledger_option
@device_option
@click.option(
    "--torch", metavar="VERSION", help="The torch that ran the tests, if not the one installed here."
)
@click.option("--repeats", is_flag=True, help="The files are runs of one job, so a pass in one means flaky.")
@click.option("--allow-vanished", is_flag=True, help="Only warn of tests that ran on the base and not now.")
@click.option("--strict", is_flag=True, help="Exit with 1 when the infrastructure failed, too.")
@click.option(
    "--issues", type=click.Path(file_okay=False, path_type=Path), help="Draft an issue per new cause here."
)
@click.option(
    "--markdown", "summary", type=click.Path(dir_okay=False, path_type=Path), help="Write a summary."
)
@click.option("-v", "--verbose", is_flag=True, help="List every group and every test.")
@json_option
def command(
    files: tuple[str, ...],
    base_files: tuple[str, ...],
    ledger_path: Path | None,
    device: str,
    torch: str | None,
    repeats: bool,
    allow_vanished: bool,
    strict: bool,
    issues: Path | None,
    summary: Path | None,
    verbose: bool,
    output: Output,
) -> int:
    """Group the failures in run records, JUnit XML, logs or event logs by cause, and say which are new."""
    output.check_writable()
    context = Context(
        ledger=open_ledger(ledger_path),
        base=read_results(base_files),
        device=device,
        torch=torch or installed_torch(),
        are_repeats=repeats,
    )
    found = triage(_read(files, strict=strict), context)
    found = replace(found, findings=tuple(_weighed(found, allow_vanished=allow_vanished, strict=strict)))
    _show(found, output, verbose=verbose)
    if issues:
        _draft_issues(found, issues, output)
    if summary:
        write_atomically(summary, markdown.summary(found).encode())
    output.write_json(findings_of(found), **json_fields_of(found))
    return int(found.is_red)


def _read(paths: tuple[str, ...], *, strict: bool) -> list[Results]:
    """A folder holds the event logs of `rankwise exec`."""
    folders = [path for path in paths if Path(path).is_dir()]
    inputs = read_results(path for path in paths if path not in folders)
    for folder in folders:
        from rankwise.instruments.evidence import enforce
        from rankwise.investigate.event_logs import read_event_logs

        run, results = read_event_logs(Path(folder)), Results(folder)
        add_run(run, results)
        # A test run has shown its own warnings. These ranks are judged together only now.
        warnings = [one for outcome in run.outcomes for one in outcome.findings if one.severity == "warning"]
        results.findings += enforce(warnings, strict=strict)
        inputs.append(results)
    return inputs


def _weighed(found: Triage, *, allow_vanished: bool, strict: bool) -> Iterator[Finding]:
    for finding in found.findings:
        is_allowed = allow_vanished and finding.code == "vanished-tests"
        yield replace(finding, severity="warning", hint="") if is_allowed else finding
    if any(group.status == "infrastructure" for group in found.groups):
        message = "the job says nothing about the tests that it could not run"
        yield Finding(code="infrastructure", severity="error" if strict else "warning", message=message)


def _show(found: Triage, output: Output, *, verbose: bool) -> None:
    if found.differences:
        output.say(f"{differences_heading(found.differences)}:\n")
        for text in difference_paragraphs(found.differences, everything=verbose):
            output.say(text)
        if found.groups:
            output.say("All failures by cause:\n")
    ordered = in_reading_order(found.groups)
    shown = ordered if verbose else ordered[:_MAX_GROUPS_SHOWN]
    first_limit = next((group for group in shown if group.is_device_limit), None)
    for group in shown:
        if group is first_limit:
            output.say(f"{DEVICE_LIMITS}:\n")
        output.say(paragraph(group_lines(group, all_tests=verbose)))
    if len(shown) < len(ordered):
        output.say(f"and {count_of(len(ordered) - len(shown), 'more group')}; -v lists them\n")
    skips = found.skips if verbose else found.skips[:_MAX_SKIPS_SHOWN]
    for one in skips:
        output.say(skips_line(one))
    if len(skips) < len(found.skips):
        output.say(f"and {count_of(len(found.skips) - len(skips), 'more reason')} to skip; -v lists them")
    for finding in found.findings:
        output.show(finding)
    counts = ", ".join(f"{count:,} {status}" for status, count in sorted(found.counts.items()))
    output.say(f"{verdict_of(found)}{f'; tests: {counts}' if counts else ''}")


def _draft_issues(found: Triage, folder: Path, output: Output) -> None:
    new = [group for group in found.groups if group.status == "new"]
    for number, group in enumerate(new, 1):
        write_atomically(
            folder / f"{number:03}-{group.labels.symptom}.md", markdown.issue_draft(group).encode()
        )
    output.say(f"drafted {count_of(len(new), 'issue')} in {folder}")
