"""What is alive at a moment, by kind and by line."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from rankwise.memory.analysis.kind import Kind
from rankwise.memory.analysis.origin import Provenance, readable_stack
from rankwise.memory.analysis.trace import Mask, Numbers, Trace
from rankwise.records.finding import Location, locate, shown_path
from rankwise.records.memory import Holding
from rankwise.support.frames import Line, Route, module_of
from rankwise.support.units import format_size

LINES_SHOWN = 6
_SOURCE_WIDTH = 60
_NO_STACK = "no stack was recorded"


def holdings_of(trace: Trace, rows: Mask, kinds: Numbers) -> list[Holding]:
    """Largest first. Each takes its words and its stack from its largest share."""
    keys, groups, counts = np.unique(
        trace.origin[rows] * len(Kind) + kinds[rows], return_inverse=True, return_counts=True
    )
    sizes = np.zeros(len(keys), np.int64)
    np.add.at(sizes, groups, trace.size[rows])
    merged: dict[object, tuple[Provenance, Kind, int, int]] = {}
    for size, count, key in sorted(
        zip(sizes.tolist(), counts.tolist(), keys.tolist(), strict=True), reverse=True
    ):
        origin, kind = trace.origins[key // len(Kind)], Kind(key % len(Kind))
        telling_words = origin.what if origin.backward or not origin.line else ""
        place = (origin.line, _library_line(origin), kind, telling_words, origin.holder)
        largest, _, size_so_far, count_so_far = merged.get(place, (origin, kind, 0, 0))
        merged[place] = (largest, kind, size_so_far + size, count_so_far + count)
    return sorted((_holding(*group) for group in merged.values()), key=lambda holding: -holding.bytes)


def _library_line(origin: Provenance) -> Line:
    if origin.route is None or not origin.route.library_lines:
        return "", 0
    return origin.route.innermost


def _holding(origin: Provenance, kind: Kind, size: int, count: int) -> Holding:
    path, line = origin.line or ("", 0)
    library_path, library_line = _library_line(origin)
    what = "" if origin.what == kind.label else origin.what
    if not (what or path):
        what = "inside torch" if origin.stack else _NO_STACK
    return Holding(
        kind=kind.label,
        bytes=size,
        count=count,
        path=path,
        line=line,
        library_path=library_path,
        library_line=library_line,
        what=what,
        stack=readable_stack(origin),
    )


def bytes_by_kind(holdings: Iterable[Holding]) -> dict[str, int]:
    totals: Counter[str] = Counter()
    for holding in holdings:
        totals[holding.kind] += holding.bytes
    return dict(totals.most_common())


def note_of(holding: Holding) -> str:
    count = f" in {holding.count:,} blocks" if holding.count > 1 else ""
    what = f" ({holding.what})" if holding.what else ""
    return f"{format_size(holding.bytes)} {holding.kind}{count}{what}"


def locations_of(holdings: Sequence[Holding], *, is_local: bool) -> tuple[Location, ...]:
    """The largest that have a line. Source text is read only for code that ran here."""
    by_line: dict[Line, list[Location]] = {}
    for holding in _largest(holdings):
        if not holding.path:
            continue
        line, note = (holding.path, holding.line), note_of(holding)
        rows = by_line.setdefault(line, [])
        if not holding.library_path:
            rows += located(line, note, is_local=is_local)
            continue
        # The figures stand at the library's lines, since one call of a library leads to many.
        route = Route(line, ((holding.library_path, holding.library_line),))
        caller, inside = located(route, "", is_local=is_local)
        if not rows:
            rows.append(caller)
        rows.append(replace(inside, note=note))
    return tuple(location for rows in by_line.values() for location in rows)


def located(where: Route | Line | None, note: str, *, is_local: bool) -> tuple[Location, ...]:
    locations = locate(where, note=note, with_source=is_local)
    return tuple(replace(at, source=shortened(at.source)) for at in locations)


def shortened(source: str) -> str:
    return source if len(source) <= _SOURCE_WIDTH else source[: _SOURCE_WIDTH - 3] + "..."


def lines_without_location(holdings: Sequence[Holding]) -> list[str]:
    """What `locations_of` leaves out."""
    shown = _largest(holdings)
    lines = [f"with no line: {note_of(holding)}" for holding in shown if not holding.path]
    if rest := holdings[len(shown) :]:
        lines.append(f"and {format_size(sum(holding.bytes for holding in rest))} in smaller holders")
    return lines


def _largest(holdings: Sequence[Holding]) -> list[Holding]:
    total = sum(holding.bytes for holding in holdings)
    return [holding for holding in holdings[:LINES_SHOWN] if holding.bytes * 200 >= total]


def kinds_line(kinds: Mapping[str, int]) -> str:
    return "by kind: " + ", ".join(f"{format_size(size)} {kind}" for kind, size in kinds.items())


def place_of(holding: Holding) -> str:
    """Such as `train.py:7`, or `train.py:7 > peft/layer.py:120` where a library allocated."""
    if not holding.path:
        return holding.what
    place = f"{shown_path(holding.path)}:{holding.line}"
    if holding.library_path:
        return f"{place} > {shown_path(holding.library_path)}:{holding.library_line}"
    return place


def module_of_largest(holdings: Sequence[Holding]) -> str:
    return module_of(holdings[0].library_path or holdings[0].path) if holdings else ""


def holding_rows(holdings: Sequence[Holding], top: int) -> list[str]:
    rows = [
        (format_size(holding.bytes), holding.kind, place_of(holding), holding.what if holding.path else "")
        for holding in holdings[:top]
    ]
    if rest := holdings[top:]:
        rows.append((format_size(sum(holding.bytes for holding in rest)), f"in {len(rest)} more", "", ""))
    return columns(rows, [0])


def columns(rows: Sequence[Sequence[str]], right: Iterable[int] = ()) -> list[str]:
    """A table as aligned lines; the columns numbered in `right` hold figures."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    sides = [">" if index in set(right) else "<" for index in range(len(widths))]
    return [
        "  ".join(
            f"{cell:{side}{width}}" for cell, side, width in zip(row, sides, widths, strict=True)
        ).rstrip()
        for row in rows
    ]
