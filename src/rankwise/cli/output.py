"""Where a command's words and its JSON go."""

from collections.abc import Iterable
from pathlib import Path

import click

from rankwise.records.checked import Checked
from rankwise.records.finding import Finding
from rankwise.report.json_output import STANDARD_OUTPUT, write_json
from rankwise.support.files import reserve
from rankwise.support.text import as_plain_text


class Output:
    """With `--json -`, words move to standard error so that standard output holds the JSON alone."""

    def __init__(self, json_target: str | None) -> None:
        self.json_target = json_target
        self.words_to_stderr = json_target == STANDARD_OUTPUT

    def say(self, text: str = "") -> None:
        click.echo(as_plain_text(text), err=self.words_to_stderr)

    def show(self, finding: Finding, *, on_stderr: bool = False) -> None:
        label, _, rest = as_plain_text(str(finding)).partition(":")
        colour = "red" if finding.severity == "error" else "yellow"
        click.echo(
            f"{click.style(label, fg=colour, bold=True)}:{rest}", err=on_stderr or self.words_to_stderr
        )

    def show_checked(self, checked: Checked) -> None:
        """The last line of a command that has run a program."""
        click.echo(f"rankwise: {checked.closing_line()}", err=True)

    def echo_ranks(self, stream: str, text: str) -> None:
        click.echo(text, nl=False, err=stream == "stderr" or self.words_to_stderr)

    def check_writable(self) -> None:
        """For a long command: refuse now, and leave no earlier run's JSON to be taken for this one's."""
        if self.json_target is not None and self.json_target != STANDARD_OUTPUT:
            reserve(Path(self.json_target))

    def write_json(self, findings: Iterable[Finding], **fields: object) -> None:
        if self.json_target is not None:
            write_json(self.json_target, findings, **fields)


json_option = click.option(
    "--json",
    "output",
    type=click.Path(dir_okay=False, allow_dash=True),
    callback=lambda _context, _parameter, target: Output(target),
    help="Also write the result as JSON; - is standard output.",
)

strict_option = click.option("--strict", is_flag=True, help="Fail on warnings too.")
