"""`rankwise explain`."""

import textwrap

import click

from rankwise.cli.output import Output, json_option
from rankwise.records.codes import codes_by_part
from rankwise.records.ignoring import known_codes


@click.command()
@click.argument("code", required=False)
@json_option
def command(code: str | None, output: Output) -> int:
    """Say what a finding code means and what to do about it. With no CODE, list them all."""
    wanted = None if code is None else known_codes([code])
    entries = [
        (part, entry)
        for part, codes in codes_by_part().items()
        for entry in codes
        if wanted is None or entry.name in wanted
    ]
    for part, entry in entries:
        if wanted is None:
            output.say(f"{entry.name:24}{entry.summary}")
        else:
            paragraphs = (entry.summary, entry.cause, f"What to do: {entry.remedy}")
            output.say(
                "\n\n".join([f"{entry.name} ({part.lower()})", *map(textwrap.fill, paragraphs)]) + "\n"
            )
    output.write_json([], codes=[{"part": part, **entry._asdict()} for part, entry in entries])
    return 0
