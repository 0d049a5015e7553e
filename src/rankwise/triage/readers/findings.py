"""Rankwise's own findings as causes, whether they are stored in a record or printed in a log."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from rankwise.records.finding import Finding, Location
from rankwise.triage.causes import MAX_HEADLINE, MAX_MESSAGE, Cause, Weight, cause_from
from rankwise.triage.readers.tracebacks import Error, TracebackReader

FINDING_START = re.compile(r"error\[([a-z-]{1,40})\]: (.*)")
MAX_FINDING_LINES = 2000

_RANKS = r"ranks? (\d{1,6}(?:(?:-|, )\d{1,6})*)"
_ROW = re.compile(rf"(?:{_RANKS} +| *)(\S+):(\d{{1,9}})(?:  +(.*?))?(?:  .*)?$")
_MAX_RANK_RANGE = 4096


def parse_finding(lines: Sequence[str]) -> Finding:
    """The inverse of `str(finding)`, as far as triage needs it."""
    start = FINDING_START.match(lines[0])
    code, message = start.groups() if start else ("", lines[0])
    body = [line[2:] for line in lines[1:]]
    rows = []
    for line in body:
        if (row := _ROW.match(line[:MAX_HEADLINE])) is None:
            break
        rows.append(row)
    in_rows = {rank for row in rows for rank in _numbers(row[1] or "")}
    leading = re.match(_RANKS, message)
    blames_one_side = code in ("rank-failed", "rank-crashed", "timeout", "missing-rank") or not in_rows
    return Finding(
        code=code,
        message=message,
        ranks=tuple(_numbers(leading[1]) if leading and blames_one_side else sorted(in_rows)),
        locations=tuple(Location(row[2], int(row[3]), source=row[4] or "") for row in rows),
        details="\n".join(line for line in body[len(rows) :] if not line.startswith("hint: ")),
    )


def cause_of_finding(finding: Finding) -> Cause:
    if finding.code == "rank-failed":
        cause = _exception_in(finding)
    else:
        headline = finding.headline[:MAX_HEADLINE]
        cause = Cause(headline=headline, message=headline, stack=str(finding)[:MAX_MESSAGE])
    places = (Location(at.path, at.line, source=at.source) for at in finding.locations)
    return replace(cause, weight=Weight.ERROR, ranks=finding.ranks, location=next(places, cause.location))


def cause_of_summary(summary: str) -> Cause:
    """pytest's one line about a failure, which for a `ranks` test starts with the ranks."""
    if re.match(f"{_RANKS} failed: ", summary):
        return cause_of_finding(parse_finding([f"error[rank-failed]: {summary}"]))
    return cause_from(summary)


def _exception_in(finding: Finding) -> Cause:
    errors: list[Error] = []
    reader = TracebackReader(errors.append, None)
    for line in finding.details.splitlines():
        if not line.startswith("note: rank"):
            reader.feed(line)
    causes = [error.freeze() for error in errors if not error.is_replaced]
    summary = cause_from(finding.message.partition(" failed: ")[2] or finding.message)
    return max(causes, key=lambda cause: cause.weight, default=summary)


def _numbers(text: str) -> list[int]:
    ends = [[int(end) for end in part.split("-")] for part in text.split(", ") if part]
    return [rank for pair in ends for rank in range(pair[0], pair[-1] + 1)[:_MAX_RANK_RANGE]]
