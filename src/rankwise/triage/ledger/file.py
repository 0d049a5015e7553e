"""Reads `known-failures.toml`, and reports the entries that have gone stale."""

import datetime
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from rankwise.config.tables import MAX_TOML_BYTES
from rankwise.records.finding import Finding, Location
from rankwise.support.errors import UsageError
from rankwise.support.files import read_text
from rankwise.support.suggest import unknown_name
from rankwise.triage.causes import Cause
from rankwise.triage.ledger.entry import Entry, make_entry
from rankwise.triage.literals import LiteralIndex
from rankwise.triage.names import Pattern, PatternIndex, file_of
from rankwise.triage.results import UNEXPECTED_PASS

TABLE = "failure"
_MAX_UNFILED = 100
_MAX_ALIKE = 20
_TABLE_HEADER = re.compile(rf"[ \t]*\[\[[ \t]*{TABLE}[ \t]*\]\]", re.IGNORECASE)


class Listing(NamedTuple):
    """One name in the `tests` of one entry."""

    number: int
    pattern: str


class Ledger:
    def __init__(self, path: Path, entries: Sequence[Entry] = (), lines: Sequence[int] = ()) -> None:
        self.path = path
        self.entries = entries
        self._lines = lines if len(lines) == len(entries) else [1] * len(entries)
        self._index = PatternIndex(
            (Pattern(test), Listing(number, test))
            for number, entry in enumerate(entries)
            for test in entry.tests
        )

    def listings_of(self, test: str) -> list[Listing]:
        return sorted(listing for _, listing in self._index.matching(test)) if self.entries else []

    def entries_of(self, test: str) -> list[Entry]:
        return [
            self.entries[number] for number in dict.fromkeys(number for number, _ in self.listings_of(test))
        ]

    def entries_like(self, cause: Cause) -> list[Entry]:
        """Those that match the error, in any test. Of the few that cannot be filed, the first are tried."""
        index = self._by_match
        numbers = index.filed_under(f"{cause.headline}\n{cause.message}") + index.unfiled[:_MAX_UNFILED]
        entries = [self.entries[number] for number in sorted(numbers)]
        matching = (entry for entry in entries if entry.match != ".*" and entry.matches(cause))
        return list(itertools.islice(matching, _MAX_ALIKE))

    @functools.cached_property
    def _by_match(self) -> LiteralIndex:
        return LiteralIndex(entry.literals for entry in self.entries)

    def unmatched(self, tests: Iterable[str]) -> list[Listing]:
        matched = {listing for test in tests for listing in self.listings_of(test)}
        listings = (
            Listing(number, test) for number, entry in enumerate(self.entries) for test in entry.tests
        )
        return [listing for listing in listings if listing not in matched]

    def location_of(self, number: int) -> Location:
        return Location(str(self.path), self._lines[number])

    def expired_findings(self, today: datetime.date) -> Iterator[Finding]:
        for number, entry in enumerate(self.entries):
            if entry.has_expired(today):
                yield expired_finding(entry, self.location_of(number))

    def unmatched_findings(self, listings: Iterable[Listing]) -> Iterator[Finding]:
        for listing in listings:
            yield Finding(
                code="unmatched-known-failure",
                severity="warning",
                message=f"{listing.pattern} matches no test ({self.entries[listing.number].issue})",
                hint="correct the name, or drop it with `rankwise known prune --unmatched`.",
                locations=(self.location_of(listing.number),),
            )


def names_one_file(pattern: str) -> str:
    """The file that a pattern is confined to, if it is."""
    path = file_of(pattern)
    return "" if "*" in path or "?" in path else path


def expired_finding(entry: Entry, location: Location) -> Finding:
    return Finding(
        code="expired-known-failure",
        severity="warning",
        message=f"the known failure {entry.issue} expired on {entry.expires}, and excuses nothing now",
        hint="fix the fault, or move the date.",
        locations=(location,),
    )


def unexpected_pass_finding(test: str, entry: Entry) -> Finding:
    return Finding(
        code=UNEXPECTED_PASS,
        message=f"{test} passed, but is listed as a known failure ({entry.issue})",
        hint="if it is fixed, drop the entry or the marker; if it fails only sometimes, set flaky to true.",
    )


def read_ledger(path: Path, *, must_exist: bool = False) -> Ledger:
    if not must_exist and not path.exists():
        return Ledger(path)
    return parse_ledger(read_text(path, max_bytes=MAX_TOML_BYTES), path)


def parse_ledger(text: str, path: Path) -> Ledger:
    lines = [number for number, line in enumerate(text.split("\n"), 1) if _TABLE_HEADER.match(line)]
    tables = _tables(text, path)
    places = [f"{path}:{line}" for line in lines]
    if len(places) != len(tables):
        places = [f"{path}: entry {number}" for number in range(1, len(tables) + 1)]
    entries = [make_entry(table, place) for table, place in zip(tables, places, strict=True)]
    for entry, place in zip(entries, places, strict=True):
        if not entry.tests:
            raise UsageError(f"{place}: `tests` is missing or empty; list the tests that fail")
    return Ledger(path, entries, lines)


def _tables(text: str, path: Path) -> list[object]:
    # Not tomlkit, which is ten times slower: every pytest process reads the ledger as it starts.
    try:
        document = msgspec.toml.decode(text, type=dict[str, object])
    except msgspec.DecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from error
    except RecursionError as error:
        raise UsageError(f"{path} is nested too deeply") from error
    tables: list[object] = []
    for key, value in document.items():
        if key.lower() != TABLE:
            raise UsageError(f"{path}: {unknown_name('table', key, [TABLE])}")
        if not isinstance(value, list):
            raise UsageError(f"{path}: start each entry with [[{TABLE}]], in double brackets")
        tables += value
    return tables
