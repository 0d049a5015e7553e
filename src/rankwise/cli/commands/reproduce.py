"""`rankwise reproduce`: what a failure needs in order to happen."""

import click

from rankwise.cli.output import Output, json_option, strict_option
from rankwise.config.settings import MAX_WORLD_SIZE
from rankwise.investigate.reproduce import Trial, reproduce
from rankwise.records.finding import Finding
from rankwise.session.device_choice import AUTO, device_names
from rankwise.support.text import count_of


@click.command()
@click.argument("test")
@click.option(
    "--device", metavar="NAMES", help="Where it fails, then the devices to compare. Default: as pytest."
)
@click.option("-n", "--ranks", type=click.IntRange(1, MAX_WORLD_SIZE), help="The world size to start from.")
@click.option(
    "--repeat", type=click.IntRange(1, 10_000), default=3, show_default=True, help="Runs as it stands."
)
@strict_option
@json_option
def command(
    test: str, device: str | None, ranks: int | None, repeat: int, strict: bool, output: Output
) -> int:
    """Repeat a test, vary its world size and device, and say what its failure needs."""
    output.check_writable()
    devices = ["" if name == AUTO else name for name in device_names(device)] if device is not None else []
    found = reproduce(
        test,
        devices=devices,
        ranks=ranks,
        repeat=repeat,
        strict=strict,
        tell=lambda trial: output.say(_row(trial)),
    )
    findings = []
    if (cause := found.cause) is None:
        output.say(f"{found.test} {found.conclusion}")
    else:
        locations = (cause.location,) if cause.location else ()
        findings.append(
            Finding(
                code="reproduced",
                message=f"{found.test} {found.conclusion}",
                ranks=cause.ranks,
                locations=locations,
                details=cause.headline,
            )
        )
        output.show(findings[0])
    if not found.checked.is_empty:
        output.show_checked(found.checked)
    output.write_json(
        findings,
        test=found.test,
        conclusion=found.conclusion,
        trials=found.trials,
        checked=found.checked.as_json(),
    )
    return len(findings)


def _row(trial: Trial) -> str:
    result = (
        f"{trial.result} ({trial.failures} of {trial.runs} runs fail)" if trial.runs > 1 else trial.result
    )
    size = count_of(trial.ranks, "rank") if trial.ranks else "no ranks"
    return f"{trial.device or '-':<10} {size:<9} {result}{f': {trial.note}' if trial.note else ''}"
