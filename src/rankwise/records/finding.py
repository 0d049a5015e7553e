"""A finding says what happened, where on each rank, and what to do."""

import linecache
import os
from collections.abc import Iterable
from typing import Literal

import msgspec

from rankwise.support.frames import Line

Severity = Literal["error", "warning"]


class Location(msgspec.Struct, frozen=True):
    path: str
    line: int
    rank: int | None = None
    column: int | None = None
    source: str = ""
    """The text of the line."""
    note: str = ""
    """What happened there, such as `float32[4, 4] strides (1, 4)`."""


class Finding(msgspec.Struct, frozen=True, kw_only=True):
    code: str
    severity: Severity = "error"
    message: str
    hint: str = ""
    ranks: tuple[int, ...] = ()
    locations: tuple[Location, ...] = ()
    details: str = ""
    """Preformatted lines shown below the locations: a traceback, a stack or a table."""

    def __str__(self) -> str:
        lines = [*_location_lines(self.locations), *self.details.splitlines()]
        if self.hint:
            lines.append(f"hint: {self.hint}")
        return "\n".join([self.headline, *(f"  {line}".rstrip() for line in lines)])

    @property
    def headline(self) -> str:
        return f"{self.severity}[{self.code}]: {self.message}"


class FindingError(RuntimeError):
    """Stops the user's code at a fault. The finding is reported in place of a traceback."""

    def __init__(self, finding: Finding, *others: Finding) -> None:
        super().__init__(finding, *others)
        self.finding = finding

    def __str__(self) -> str:
        return "\n".join(map(str, self.args))


def locate(line: Line | None, rank: int | None = None, note: str = "") -> tuple[Location, ...]:
    """The location of a line with its source text, ready for `Finding.locations`; empty for no line."""
    if line is None:
        return ()
    path, number = line
    return (Location(path, number, rank, source=linecache.getline(path, number).strip(), note=note),)


def has_error(findings: Iterable[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 1`, `ranks 0, 1` or `ranks 0-3, 7`."""
    ordered = sorted(set(ranks))
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    parts = (f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {', '.join(parts)}"


def short_path(path: str) -> str:
    """The path from the working directory, if it lies below it."""
    try:
        return path.removeprefix(os.path.join(os.getcwd(), ""))
    except OSError:
        return path


def _location_lines(locations: Iterable[Location]) -> list[str]:
    """Aligned rows, in which ranks that did the same thing share a row."""
    folded: dict[Location, list[int]] = {}
    for location in locations:
        ranks = folded.setdefault(msgspec.structs.replace(location, rank=None), [])
        if location.rank is not None:
            ranks.append(location.rank)
    rows = [
        (name_ranks(ranks) if ranks else "", f"{short_path(at.path)}:{at.line}", at.source, at.note)
        for at, ranks in folded.items()
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True) if width) for row in rows
    ]
