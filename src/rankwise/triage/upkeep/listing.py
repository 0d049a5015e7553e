"""Which entries a run's failures call for, and which entries its passes have made needless."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from rankwise.records.node_ids import without_device
from rankwise.triage.causes import Cause, Weight, steady_parts
from rankwise.triage.judging import Context, Judge
from rankwise.triage.ledger.entry import Entry
from rankwise.triage.ledger.file import Listing
from rankwise.triage.results import Failure, Results

_LONG_ENOUGH = 120


def unexcused_failures(inputs: Sequence[Results], context: Context) -> list[Failure]:
    judged = Judge(inputs, context).judge_all()
    return [one.failure for one in judged if not one.issue and one.status != "infrastructure"]


def why_not_listable(failure: Failure) -> str:
    if not failure.test:
        return "it is outside any test"
    if failure.in_collection:
        return "an error in collection is never excused"
    return "the file does not show the error beneath" if failure.cause.weight is Weight.WRAPPER else ""


def entries_for(failures: Iterable[Failure], template: Entry) -> list[Entry]:
    """One for each error and set of devices. What the template leaves empty comes from the failures."""
    devices: dict[tuple[str, str], set[str]] = defaultdict(set)
    for failure in failures:
        devices[_name(failure), template.match or match_for(failure.cause)].add(failure.device)
    tests: dict[tuple[str, tuple[str, ...]], list[str]] = defaultdict(list)
    for (test, match), seen in devices.items():
        tests[match, template.devices or tuple(sorted(seen - {""}))].append(test)
    return [
        replace(template, tests=tuple(names), match=match, devices=limit)
        for (match, limit), names in tests.items()
    ]


def match_for(cause: Cause) -> str:
    """The error without what differs from run to run. An assertion keeps its values."""
    headline = cause.headline.replace("AssertionError: assert ", "assert ", 1).removesuffix("...")
    is_comparison = cause.is_assertion and "0x" not in headline
    parts = (headline,) if is_comparison else steady_parts(headline)
    kept, room = [], _LONG_ENOUGH * (1 + is_comparison)
    for part in parts:
        kept.append(re.sub(r"([\\.^$*+?{}\[\]|()])", r"\\\1", part[:room]))
        if (room := room - len(part)) <= 0 or len(kept) > 3:
            break
    pattern = ".+".join(kept).removeprefix(".+")
    return pattern if pattern.strip(".+ ") else headline


def fixed_listings(inputs: Sequence[Results], context: Context) -> Iterator[Listing]:
    """Names whose tests all passed, on every device that the entry lists."""
    ledger = context.ledger
    passed_on: dict[Listing, set[str]] = defaultdict(set)
    needed: set[Listing] = set()
    for results in inputs:
        for test, status in results.statuses.items():
            for listing in ledger.listings_of(test):
                setting = context.setting_of(test, results)
                if ledger.entries[listing.number].why_not_in(setting):
                    continue
                if status in ("passed", "xpassed") and test not in results.passed_on_retry:
                    passed_on[listing].add(setting.device)
                else:
                    needed.add(listing)
    for listing, devices in passed_on.items():
        entry = ledger.entries[listing.number]
        if listing not in needed and not entry.flaky and devices.issuperset(entry.devices):
            yield listing


def _name(failure: Failure) -> str:
    """Without its device if that is its only parameter, so that the name holds however many a run has."""
    shorter = without_device(failure.test, failure.device)
    return failure.test if "[" in shorter else shorter
