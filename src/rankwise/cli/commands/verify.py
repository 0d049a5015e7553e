"""`rankwise verify`: whether a change is a fix."""

from collections.abc import Iterator, Sequence

import click

from rankwise.cli.output import Output, json_option, strict_option
from rankwise.investigate.verify import verify
from rankwise.records.finding import Finding
from rankwise.support.text import count_of
from rankwise.triage.comparison import Change, Row, verdict_of

_MAX_NOTE = 200
_MEANINGS: dict[Change, str] = {
    "fixed": "what failed before passes now",
    "not fixed": "a test that failed before still fails",
    "not reproduced": "nothing failed before the change, so it shows no fix",
    "regressed": "a test that did not fail before fails now",
    "hidden": "a test is now skipped, expected to fail, gone, or checked less",
}


@click.command()
@click.argument("tests", nargs=-1, metavar="[TEST...]")
@click.option("--base", required=True, metavar="REV", help="The git revision from before the change.")
@click.option("--device", metavar="NAMES", help="Passed to pytest as --rankwise-device.")
@click.option(
    "--repeat", type=click.IntRange(1, 10_000), default=1, help="Runs on each side; the worst counts."
)
@strict_option
@json_option
def command(
    tests: tuple[str, ...], base: str, device: str | None, repeat: int, strict: bool, output: Output
) -> int:
    """Run the same tests at a revision and in the working tree, and say whether the change is a fix."""
    output.check_writable()
    options = [] if device is None else [f"--rankwise-device={device}"]
    if strict:
        options.append("--rankwise-strict")
    rows, checked = verify(base, tests, options=options, repeat=repeat, tell=output.say)
    verdict = verdict_of(rows)
    telling = [row for row in rows if row.verdict] or rows[:20]
    output.say("\n".join(["", *_table(telling)]))
    if len(telling) < len(rows):
        output.say(f"and {count_of(len(rows) - len(telling), 'other test')}")
    message = f"{verdict}: {_MEANINGS[verdict]}"
    output.say(f"\n{message}")
    findings = [] if verdict == "fixed" else [Finding(code="not-verified", message=message)]
    if not checked.is_empty:
        output.show_checked(checked)
    output.write_json(findings, verdict=verdict, tests=rows, checked=checked.as_json())
    return len(findings)


def _table(rows: Sequence[Row]) -> Iterator[str]:
    cells = [("before", "after", "verdict", "test", "")]
    cells += [(row.before, row.after, row.verdict or "-", row.test, row.note) for row in rows]
    widths = [max(len(line[column]) for line in cells) for column in range(3)]
    for *states, test, note in cells:
        start = "  ".join(state.ljust(width) for state, width in zip(states, widths, strict=True))
        yield f"{start}  {test}"
        if note:
            yield f"{' ' * len(start)}    {note[:_MAX_NOTE]}"
