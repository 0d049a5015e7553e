"""Which entries a run's failures call for, and which entries its passes have made needless."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from rankwise.records.node_ids import without_device
from rankwise.triage.causes import VARYING, Cause, Weight, without_memory_figures
from rankwise.triage.judging import Context, Judge
from rankwise.triage.ledger.entry import Entry
from rankwise.triage.ledger.file import Listing
from rankwise.triage.results import Failure, Results

_LONG_ENOUGH = 160
_MOST_PARTS = 4
# Besides numbers: the folders of an absolute path, a temporary name, and a value that pytest has shortened.
_UNSTEADY = re.compile(
    rf"[^\s'\"(\[]{{0,40}}\.\.\.[^\s'\")\]]*|{VARYING.pattern}"
    rf"|(?<![\w./:])(?:/[\w.@+-]+)+(?=/)|\btmp\w{{8}}\b"
)
_SMALL_INTEGER = re.compile(r"-?\d{1,4}")
_NUMBER_IS_ALL = re.compile(r"[\w.]+: -?\d+$")
_SAYS_LITTLE = re.compile(
    r"^[\w.]+:?$|^(?:AssertionError: )?assert (?:not )?(?:True|False|None|0|\[\])$|DID NOT (?:RAISE|WARN)"
    r"|(?:Tensor-likes|Scalars|Arrays) are not|Not equal to tolerance|Booleans mismatch|(?:True|False) is not"
)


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
    devices: dict[tuple[str, str, str], set[str]] = defaultdict(set)
    for failure in failures:
        match, source = template.match, ""
        if not match:
            match, source = match_for(failure.cause), _source_for(failure.cause)
        devices[_name(failure), match, source].add(failure.device)
    tests: dict[tuple[str, str, tuple[str, ...]], list[str]] = defaultdict(list)
    for (test, match, source), seen in devices.items():
        tests[match, source, template.devices or tuple(sorted(seen - {""}))].append(test)
    return [
        replace(template, tests=tuple(names), match=match, source=source, devices=limit)
        for (match, source, limit), names in tests.items()
    ]


def match_for(cause: Cause) -> str:
    """The error, with `.+` for what differs from run to run."""
    headline = cause.headline.replace("AssertionError: assert ", "assert ", 1).removesuffix("...")
    parts = _lasting_parts(
        headline, keeps_integers=cause.is_assertion or bool(_NUMBER_IS_ALL.match(headline))
    )
    if len(parts) > _MOST_PARTS:  # Each further `.+` would multiply the time that a search can take.
        parts = [*parts[: _MOST_PARTS - 1], max(parts[_MOST_PARTS - 1 :], key=len)]
    kept = []
    for part in parts:
        short = part if len(part) <= _LONG_ENOUGH else part[:_LONG_ENOUGH].rstrip("0123456789")
        kept.append(re.sub(r"([\\.^$*+?{}\[\]|()])", r"\\\1", short))
    pattern = ".+".join(kept).removeprefix(".+")
    return pattern if pattern.strip(".+ ") else headline


def _lasting_parts(headline: str, *, keeps_integers: bool) -> list[str]:
    """An assertion's whole numbers are its values, and stay."""
    text = without_memory_figures(headline)
    parts: list[str] = []
    start = 0
    for found in _UNSTEADY.finditer(text):
        if keeps_integers and _SMALL_INTEGER.fullmatch(found[0]):
            continue
        if found.start() > start or not parts:
            parts.append(text[start : found.start()])
        start = found.end()
    return [*parts, text[start:]]


def _source_for(cause: Cause) -> str:
    """An error that says next to nothing is told from the test's other errors by its line."""
    says_little = _SAYS_LITTLE.search(cause.headline) or (cause.is_assertion and ".+" in match_for(cause))
    if not says_little or cause.location is None:
        return ""
    return cause.location.source.partition("  ")[0][:_LONG_ENOUGH]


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
