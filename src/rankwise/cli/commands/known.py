"""`rankwise known`: keeps `known-failures.toml` up to date."""

import datetime
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click
import msgspec
from msgspec.structs import replace

from rankwise.cli.output import Output, json_option
from rankwise.cli.triage_options import (
    device_option,
    find_ledger,
    installed_torch,
    ledger_option,
    open_ledger,
)
from rankwise.support.errors import UsageError
from rankwise.support.text import count_of
from rankwise.triage.gate import stale_listings
from rankwise.triage.judging import Context
from rankwise.triage.ledger.editing import save, with_entries, without_listings
from rankwise.triage.ledger.entry import Entry, make_entry
from rankwise.triage.ledger.file import Ledger, Listing, read_ledger
from rankwise.triage.names import Pattern, PatternIndex
from rankwise.triage.readers import read_results
from rankwise.triage.results import Failure
from rankwise.triage.upkeep.importing import read_list
from rankwise.triage.upkeep.listing import entries_for, fixed_listings, unexcused_failures, why_not_listable

Function = TypeVar("Function", bound=Callable[..., int])

_dry_run_option = click.option("--dry-run", is_flag=True, help="Say what would change, and change nothing.")


def _entry_options(function: Function) -> Function:
    options = (
        click.option("--issue", default="", help="The issue that tracks the failures."),
        click.option("--match", default="", help="Words of the error, or a regular expression."),
        click.option("--device", "devices", default="", help="Limit the entries to these devices."),
        click.option("--torch", default="", metavar="RANGE", help="Limit them to a range such as '>=2.13'."),
        click.option("--flaky", is_flag=True, help="The tests may also pass."),
        click.option("--expires", type=click.DateTime(["%Y-%m-%d"]), help="The last day on which they hold."),
    )
    for option in reversed(options):
        function = option(function)
    return function


@click.group()
def command() -> None:
    """List, add, prune and import known failures."""


@command.command("list")
@ledger_option
@json_option
def list_entries(ledger_path: Path | None, output: Output) -> int:
    """Check the known failures and show them."""
    ledger = open_ledger(ledger_path)
    _show(ledger.entries, output)
    expired = list(ledger.expired_findings(datetime.date.today()))
    for finding in expired:
        output.show(finding)
    output.say(f"{count_of(len(ledger.entries), 'known failure')} in {ledger.path}")
    output.write_json(expired, entries=ledger.entries)
    return 0


@command.command()
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@click.option("--test", "tests", multiple=True, metavar="PATTERN", help="Only these tests; may be repeated.")
@_entry_options
@_dry_run_option
@ledger_option
@json_option
def add(
    files: tuple[str, ...],
    tests: tuple[str, ...],
    dry_run: bool,
    ledger_path: Path | None,
    output: Output,
    **fields: Any,
) -> int:
    """List the new failures in run records, JUnit XML or logs. With --match, only those that match."""
    template = _template(fields)
    if not template.issue:
        raise UsageError("give --issue: every known failure has an issue that tracks it")
    ledger, patterns = read_ledger(find_ledger(ledger_path)), [Pattern(test) for test in tests]
    chosen = [
        failure
        for failure in _listable_failures(files, ledger, template, output)
        if not patterns or any(pattern.matches(failure.test) for pattern in patterns)
    ]
    return _append(ledger, entries_for(chosen, template), output, dry_run=dry_run)


@command.command("import")
@click.argument("path", type=click.Path(dir_okay=False, path_type=Path))
@click.option(
    "--run", "runs", multiple=True, metavar="FILE", help="Take each test's error from these results."
)
@_entry_options
@_dry_run_option
@ledger_option
@json_option
def import_list(
    path: Path, runs: tuple[str, ...], dry_run: bool, ledger_path: Path | None, output: Output, **fields: Any
) -> int:
    """Import a `Cases:` list, a skip-list dict or PyTorch's disabled tests."""
    template, ledger = _template(fields), read_ledger(find_ledger(ledger_path))
    given = {key: value for key, value in msgspec.structs.asdict(template).items() if value}
    drafts = [replace(draft, **given) for draft in read_list(path)]
    if not all(draft.issue for draft in drafts):
        raise UsageError(f"{path} names no issue; give --issue")
    if runs:
        failures = list(_listable_failures(runs, ledger, template, output))
        drafts = list(
            _with_errors_from(failures, [replace(draft, match=template.match) for draft in drafts], output)
        )
    elif not all(draft.match for draft in drafts):
        raise UsageError(f"{path} does not say how its tests fail; give --run with their results, or --match")
    return _append(ledger, drafts, output, dry_run=dry_run)


@command.command()
@click.argument("files", nargs=-1, metavar="[FILE...]")
@click.option("--unmatched", is_flag=True, help="The results are of the whole suite: drop names of no test.")
@click.option("--expired", is_flag=True, help="Also drop the entries that have expired.")
@device_option
@_dry_run_option
@ledger_option
@json_option
def prune(
    files: tuple[str, ...],
    unmatched: bool,
    expired: bool,
    device: str,
    dry_run: bool,
    ledger_path: Path | None,
    output: Output,
) -> int:
    """Drop the tests that pass in these results."""
    if not files and not expired:
        raise UsageError("give the results of a run, or --expired")
    ledger, inputs = open_ledger(ledger_path), read_results(files)
    context = Context(ledger=ledger, device=device, torch=installed_torch())
    reasons = dict.fromkeys(fixed_listings(inputs, context), "passes")
    stale = list(stale_listings(inputs, context))
    if unmatched:
        reasons |= dict.fromkeys(stale, "matches no test")
    elif stale:
        output.say(f"kept {count_of(len(stale), 'name')} of no test here; --unmatched drops them")
    for number, entry in enumerate(ledger.entries):
        if expired and entry.has_expired(context.today):
            reasons |= {Listing(number, test): "has expired" for test in entry.tests}
    text = without_listings(ledger, reasons) if reasons else None
    if text is not None and not dry_run:
        save(ledger, text)
    dropped = [
        {"test": listing.pattern, "issue": ledger.entries[listing.number].issue, "reason": reason}
        for listing, reason in sorted(reasons.items())
    ]
    for one in dropped:
        output.say(f"{one['test']} {one['reason']} ({one['issue']})")
    output.say(
        f"{'would drop' if dry_run else 'dropped'} {count_of(len(dropped), 'name')} from {ledger.path}"
    )
    output.write_json([], dropped=dropped)
    return 0


def _template(fields: dict[str, Any]) -> Entry:
    """Checked like any entry, though its `issue` and `match` may be empty."""
    given = {key: value for key, value in fields.items() if value}
    entry = make_entry({"issue": "-", "match": "-", **given}, "the options")
    return replace(entry, issue=entry.issue if "issue" in given else "", match=fields["match"])


def _listable_failures(
    files: Sequence[str], ledger: Ledger, template: Entry, output: Output
) -> Iterator[Failure]:
    device = template.devices[0] if len(template.devices) == 1 else ""
    context = Context(ledger=ledger, device=device, torch=installed_torch())
    for failure in unexcused_failures(read_results(files), context):
        if template.match and not template.matches(failure.cause):
            continue
        reason = why_not_listable(failure)
        if reason and not (template.match and failure.test and not failure.in_collection):
            output.say(f"left out {failure.name or failure.cause.headline}: {reason}")
        else:
            yield failure


def _with_errors_from(
    failures: Sequence[Failure], drafts: Sequence[Entry], output: Output
) -> Iterator[Entry]:
    index = PatternIndex(
        (Pattern(test), number) for number, draft in enumerate(drafts) for test in draft.tests
    )
    found: list[list[Failure]] = [[] for _ in drafts]
    matched = set()
    for failure in failures:
        for pattern, number in index.matching(failure.test):
            found[number].append(failure)
            matched.add(pattern.text)
    for draft, own in zip(drafts, found, strict=True):
        for test in draft.tests:
            if test not in matched:
                output.say(f"left out {test}: it has no new failure in the run")
        yield from entries_for(own, draft)


def _append(ledger: Ledger, entries: Sequence[Entry], output: Output, *, dry_run: bool) -> int:
    present = set(ledger.entries)
    entries = [entry for entry in entries if entry not in present]
    text = with_entries(ledger, entries)
    if entries and not dry_run:
        save(ledger, text)
    _show(entries, output)
    output.say(
        f"{'would add' if dry_run else 'added'} {count_of(len(entries), 'known failure')} to {ledger.path}"
    )
    output.write_json([], entries=entries)
    return 0


def _show(entries: Sequence[Entry], output: Output) -> None:
    for entry in entries:
        limits = [*entry.devices, entry.torch and f"torch {entry.torch}", "flaky" * entry.flaky]
        limits.append(f"at `{entry.source}`" if entry.source else "")
        limits.append(f"until {entry.expires}" if entry.expires else "")
        shown = ", ".join(filter(None, limits))
        output.say(f"{entry.issue}: {entry.match}{f' ({shown})' if shown else ''}")
        output.say("\n".join(f"  {test}" for test in entry.tests))
