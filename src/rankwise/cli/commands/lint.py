"""`rankwise lint`."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from rankwise.cli.output import Output, json_option
from rankwise.lint import FileResult, LintFinding, Mode, formats, lint_paths
from rankwise.lint.options import SYNTAX_ERROR, UNREADABLE_FILE
from rankwise.lint.runner import Progress
from rankwise.records.finding import has_error
from rankwise.support.errors import UsageError
from rankwise.support.text import as_plain_text

_FILES_WORTH_A_BAR = 20


@click.command()
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path, readable=False), metavar="[PATH]...")
@click.option("--fix", is_flag=True, help="Make the safe fixes, and report what is left.")
@click.option("--diff", is_flag=True, help="Print the fixes as a patch, and change nothing.")
@click.option(
    "--unsafe-fixes/--no-unsafe-fixes", default=None, help="Include fixes that may change behaviour."
)
@click.option("--select", multiple=True, metavar="CODES", help="Check only these codes, comma-separated.")
@click.option("--ignore", multiple=True, metavar="CODES", help="Do not check these codes.")
@click.option("--device", metavar="NAME", help="The project's own name for the device, such as torch_device.")
@click.option("--device-import", metavar="STATEMENT", help="The import that brings that name in.")
@click.option("--min-torch", metavar="RELEASE", help="The oldest torch that fixes must work with.")
@click.option(
    "--output-format",
    type=click.Choice(["full", "concise", "github", "sarif"], case_sensitive=False),
    default="full",
    show_default=True,
    help="concise leaves out the hints.",
)
@json_option
def command(
    paths: tuple[Path, ...], fix: bool, diff: bool, output_format: str, output: Output, **settings: object
) -> int:
    """Find code that runs only on CUDA, and port it to any accelerator."""
    if fix and diff:
        raise UsageError("give --fix or --diff, not both")
    if diff and output_format in ("github", "sarif"):
        raise UsageError(f"--diff prints a patch, so it cannot go with --output-format {output_format}")
    if output_format == "sarif" and output.words_to_stderr:
        raise UsageError("--output-format sarif and --json - both want standard output")
    mode = Mode.FIX if fix else Mode.DIFF if diff else Mode.CHECK
    overrides = {name: value for name, value in settings.items() if value not in (None, ())}
    with _progress_bar() as progress:
        results = lint_paths(paths or [Path()], mode, overrides, progress)
    findings = [finding for result in results for finding in result.findings]
    fixed = sum(result.fixed for result in results)
    if diff:
        _show_diffs(results, output)
    else:
        _show(findings, output_format, output)
    is_for_a_program = diff or output_format == "sarif"
    click.echo(_summary(results, findings, mode), err=is_for_a_program or output.words_to_stderr)
    output.write_json(findings, files=len(results), fixed=fixed if fix else 0)
    return int(has_error(findings) or (diff and fixed > 0))


@contextlib.contextmanager
def _progress_bar() -> Iterator[Progress | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import Progress as Bar

    # It is drawn by hand, because a thread that redraws it must not be running when the workers fork.
    with Bar(console=Console(stderr=True), transient=True, auto_refresh=False) as bar:
        task = bar.add_task("Checking", visible=False)
        yield lambda done, total: bar.update(
            task, completed=done, total=total, visible=total >= _FILES_WORTH_A_BAR, refresh=True
        )


def _show(findings: Sequence[LintFinding], output_format: str, output: Output) -> None:
    if output_format == "sarif":
        click.echo(formats.sarif(findings))
        return
    for finding in findings:
        if output_format == "github":
            output.say(formats.github_line(finding))
        else:
            output.say("\n".join(formats.text_lines(finding, with_hint=output_format == "full")))


def _show_diffs(results: Sequence[FileResult], output: Output) -> None:
    for result in results:
        if result.diff and (sys.stdout.isatty() or output.words_to_stderr):
            output.say(result.diff.decode(errors="replace").removesuffix("\n"))
        elif result.diff:
            click.echo(result.diff, nl=False)  # Byte for byte, so that `patch` takes it.
        for finding in result.findings:
            if finding.code in (SYNTAX_ERROR, UNREADABLE_FILE):
                click.echo(as_plain_text(*formats.text_lines(finding, with_hint=False)), err=True)


def _summary(results: Sequence[FileResult], findings: Sequence[LintFinding], mode: Mode) -> str:
    if not results:
        return "No Python files were found."
    fixed = sum(result.fixed for result in results)
    changed = _count(sum(result.fixed > 0 for result in results), "file")
    if mode is Mode.DIFF:
        return f"Would fix {fixed:,} of {_count(len(findings), 'finding')}, in {changed}."
    errors = sum(finding.severity == "error" for finding in findings)
    counts = f"{_count(errors, 'error')}, {_count(len(findings) - errors, 'warning')}"
    sentences = [f"Fixed {_count(fixed, 'finding')} in {changed}."] if fixed else []
    sentences.append(f"Checked {_count(len(results), 'file')}: {counts if findings else 'nothing'}")
    sentences[-1] += " left." if fixed else " found."
    if safe := sum(finding.fix == "safe" for finding in findings):
        sentences.append(f"[*] {safe:,} can be fixed with --fix.")
    if unsafe := sum(finding.fix == "unsafe" for finding in findings):
        sentences.append(f"{unsafe:,} can be fixed only with --unsafe-fixes.")
    return " ".join(sentences)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
