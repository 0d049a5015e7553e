"""Reads findings back from logs and JUnit XML, which hold only their text. A record has their fields."""

import re
from collections.abc import Sequence

from rankwise.records.finding import Finding, Location
from rankwise.records.run import RankOutcome
from rankwise.triage.causes import MAX_HEADLINE, Cause, cause_from
from rankwise.triage.readers.findings import causes_of_findings

FINDING_START = re.compile(r"error\[([a-z-]{1,40})\]: (.*)")
MAX_FINDING_LINES = 2000

_RANKS = r"ranks? (\d{1,6}(?:(?:-|, )\d{1,6})*)"
_RANKS_FAILED = re.compile(rf"{_RANKS} failed: (.*)")
_ROW = re.compile(rf"(?:{_RANKS} +| *)(\S+):(\d{{1,9}})(?:  +(.*?))?(?:  .*)?$")
_BLAME_THEIR_SUBJECT = ("rank-failed", "rank-crashed", "timeout", "missing-rank")
_MAX_RANK_RANGE = 4096


def causes_of_printed(lines: Sequence[str]) -> list[Cause]:
    finding = _parse(lines)
    ranks = []
    if failed := _RANKS_FAILED.match(finding.message):
        ranks = [RankOutcome(rank, "failed", failed[2]) for rank in _numbers(failed[1])]
    return causes_of_findings([finding], ranks)


def cause_of_summary(summary: str) -> Cause:
    """pytest's one line about a failure, which for a `ranks` test starts with the ranks."""
    if _RANKS_FAILED.match(summary):
        return causes_of_printed([f"error[rank-failed]: {summary}"])[0]
    return cause_from(summary)


def _parse(lines: Sequence[str]) -> Finding:
    """The inverse of `str(finding)`, as far as triage needs it."""
    start = FINDING_START.match(lines[0])
    code, message = start.groups() if start else ("", lines[0])
    body = [line[2:] for line in lines[1:]]
    locations = []
    ranks: set[int] = set()
    for line in body:
        row = _ROW.match(line[:MAX_HEADLINE])
        if row is None:
            break
        locations.append(Location(row[2], int(row[3]), source=row[4] or ""))
        ranks.update(_numbers(row[1] or ""))
    subject = re.match(_RANKS, message)
    if subject and (code in _BLAME_THEIR_SUBJECT or not ranks):
        ranks = set(_numbers(subject[1]))
    details = [line for line in body[len(locations) :] if not line.startswith("hint: ")]
    return Finding(
        code=code,
        message=message,
        ranks=tuple(sorted(ranks)),
        locations=tuple(locations),
        details="\n".join(details),
    )


def _numbers(text: str) -> list[int]:
    """Of `0-3, 7`."""
    numbers: list[int] = []
    for part in filter(None, text.split(", ")):
        first, _, last = part.partition("-")
        numbers += range(int(first), int(last or first) + 1)[:_MAX_RANK_RANGE]
    return numbers
