"""`rankwise memory`."""

from pathlib import Path

import click

from rankwise.cli.output import Output, json_option
from rankwise.records.finding import has_error
from rankwise.support.files import write_atomically
from rankwise.support.units import parse_size


@click.command("memory")
@click.argument("snapshots", metavar="SNAPSHOT...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--html", type=click.Path(dir_okay=False, path_type=Path), help="Write one offline page.")
@click.option("--top", default=10, type=click.IntRange(min=1), show_default=True, help="Lines to list.")
@click.option("--max-size", default="2GiB", show_default=True, help="Refuse a file that unpacks to more.")
@json_option
def command(snapshots: tuple[Path, ...], html: Path | None, top: int, max_size: str, output: Output) -> int:
    """Explain CUDA or XPU memory snapshots, and compare them if there are several."""
    from rankwise.memory.snapshots.analysis import analyse_file
    from rankwise.memory.snapshots.side_by_side import compare_peaks
    from rankwise.memory.snapshots.text import describe_comparison, describe_device

    _refuse_to_overwrite(snapshots, html, output.json_target)
    analyses = [analyse_file(path, parse_size(max_size)) for path in snapshots]
    timelines = [timeline for analysis in analyses for timeline in analysis.timelines]
    findings = [finding for analysis in analyses for finding in analysis.findings]
    remarks = [analysis.remark for analysis in analyses if analysis.remark]
    devices = [timeline.device for timeline in timelines]
    comparison = compare_peaks(devices)

    paragraphs = [*remarks, *(describe_device(device, top) for device in devices)]
    if comparison is not None:
        paragraphs.append(describe_comparison(comparison, top))
    for paragraph in paragraphs:
        output.say(f"{paragraph}\n")
    for finding in findings:
        output.show(finding)
    if html is not None:
        from rankwise.report.memory_page import render_memory_page

        write_atomically(html, render_memory_page(timelines, findings, comparison, remarks))
    output.write_json(findings, devices=devices, comparison=comparison, remarks=remarks)
    return 1 if has_error(findings) else 0


def _refuse_to_overwrite(snapshots: tuple[Path, ...], *targets: Path | str | None) -> None:
    """`--html *.pickle` would otherwise replace the first snapshot with the page."""
    inputs = {path.resolve() for path in snapshots}
    for target in map(Path, filter(None, targets)):
        if target.resolve() in inputs or target.name.endswith((".pickle", ".pkl", ".gz")):
            raise click.UsageError(f"{target} is named as the output, but looks like a snapshot")
