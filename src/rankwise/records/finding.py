"""A finding says what happened, where on each rank, and what to do."""

import linecache
import os
from collections.abc import Iterable
from typing import Literal

import msgspec

from rankwise.support.frames import Line, Route, installed_path, module_of, top_package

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
    inside: str = ""
    """The library, for a line of its own that the user's line before this one led to."""


class Finding(msgspec.Struct, frozen=True, kw_only=True):
    code: str
    severity: Severity = "error"
    message: str
    hint: str = ""
    ranks: tuple[int, ...] = ()
    locations: tuple[Location, ...] = ()
    details: str = ""
    """Preformatted lines shown below the locations: a traceback, a stack or a table."""
    responsible: str | None = None
    """The installed module at fault, where the checker can tell. Empty if the user's own code is."""

    def __str__(self) -> str:
        lines = [*_location_lines(self.locations), *self.details.splitlines()]
        if self.hint:
            lines.append(f"hint: {self.hint}")
        return "\n".join([self.headline, *(f"  {line}".rstrip() for line in lines)])

    @property
    def headline(self) -> str:
        return f"{self.severity}[{self.code}]: {self.message}"

    @property
    def responsible_modules(self) -> list[str]:
        """Where the checker cannot tell, every installed module that has a line here shares the blame."""
        if self.responsible is not None:
            return [self.responsible]
        return [module_of(location.path) for location in self.locations]


class FindingError(RuntimeError):
    """Stops the user's code at a fault. The finding is reported in place of a traceback."""

    def __init__(self, finding: Finding, *others: Finding) -> None:
        super().__init__(finding, *others)
        self.finding = finding

    def __str__(self) -> str:
        return "\n".join(map(str, self.args))


def locate(
    where: Route | Line | None, rank: int | None = None, note: str = "", *, with_source: bool = True
) -> tuple[Location, ...]:
    """Ready for `Finding.locations`: the user's line, then those of libraries. Empty for no line."""
    if where is None:
        return ()
    route = where if isinstance(where, Route) else Route(where)

    def source(line: Line) -> str:
        return linecache.getline(*line).strip() if with_source else ""

    locations = [Location(*route.line, rank, source=source(route.line), note=note)]
    for line in route.library_lines:
        library = top_package(module_of(line[0]))
        locations.append(
            Location(*line, rank, source=source(line), note=f"(inside {library})", inside=library)
        )
    return tuple(locations)


def left_to_library(finding: Finding, module: str, *, can_be_own: bool = True) -> Finding:
    """A missing wait that only this installed module can add, as a warning."""
    library = top_package(module)
    hint = f'only {library} can mend this: {finding.hint} To hide it, ignore "{finding.code}:{library}".'
    if can_be_own:
        hint += f' To make it an error, add "{library}" to `packages`.'
    return msgspec.structs.replace(
        finding,
        severity="warning",
        responsible=module,
        message=f"{finding.message}; the wait is missing in {library}",
        hint=hint,
    )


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


def shown_path(path: str) -> str:
    """For people to read: an installed file from its package on, and any other as `short_path`."""
    return installed_path(path) or short_path(path)


def _location_lines(locations: Iterable[Location]) -> list[str]:
    """Aligned rows, in which ranks that did the same thing share a row."""
    folded: dict[Location, list[int]] = {}
    for location in locations:
        ranks = folded.setdefault(msgspec.structs.replace(location, rank=None), [])
        if location.rank is not None:
            ranks.append(location.rank)
    rows = [
        (name_ranks(ranks) if ranks else "", f"{shown_path(at.path)}:{at.line}", at.source, at.note)
        for at, ranks in folded.items()
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True) if width) for row in rows
    ]
