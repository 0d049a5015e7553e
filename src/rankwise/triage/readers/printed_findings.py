"""Reads findings back from logs and JUnit XML, which hold only their text. A record has their fields."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from rankwise.records.finding import Finding, Location
from rankwise.records.run import RankOutcome
from rankwise.triage.causes import MAX_HEADLINE, Cause, cause_from
from rankwise.triage.readers.findings import causes_of_findings

FINDING_START = re.compile(r"error\[([a-z-]{1,40})\]: (.*)")
MAX_FINDING_LINES = 2000

_RANKS = r"ranks? (\d{1,6}(?:(?:-|, )\d{1,6})*)"
_RANKS_FAILED = re.compile(rf"{_RANKS} failed: (.*)")
_ROW = re.compile(rf"(?:{_RANKS} +| *)(\S+):(\d{{1,9}})(?:  +(.*))?$")
_THEN_FAILED = re.compile(rf"note: {_RANKS} then failed(?: at .+?:\d+)?: (?!connection closed by peer$)(.*)")
_THEN_CRASHED = re.compile(rf"note: {_RANKS} then (?:(killed by .*)|(exited with .*))")
_SUBJECT = re.compile(_RANKS)
_BLAME_THEIR_SUBJECT = ("rank-failed", "rank-crashed", "timeout")
_MAX_RANK_RANGE = 4096


def causes_of_printed(lines: Sequence[str]) -> list[Cause]:
    finding = _parse(lines)
    return causes_of_findings([finding], [*_failed_ranks(finding), *_ranks_in_footnotes(finding)])


def is_summary_of_ranks(summary: str) -> bool:
    return bool(_RANKS_FAILED.match(summary) or FINDING_START.match(summary))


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
    rows = 0
    ranks: set[int] = set()
    for line in body:
        row = _ROW.match(line[:MAX_HEADLINE])
        if row is None:
            break
        rows += 1
        source, *others = re.split(r"  +", row[4] or "")
        note = others[-1] if others else ""
        numbers = _numbers(row[1] or "")
        ranks.update(numbers)
        place = Location(row[2], int(row[3]), source=source, note=note)
        locations += [replace(place, rank=rank) for rank in numbers] or [place]
    subject = _SUBJECT.match(message)
    if subject and (code in _BLAME_THEIR_SUBJECT or not ranks):
        ranks = set(_numbers(subject[1]))
    elif subject:
        ranks.update(_numbers(subject[1]))
    details = [line for line in body[rows:] if not line.startswith("hint: ")]
    return Finding(
        code=code,
        message=message,
        ranks=tuple(sorted(ranks)),
        locations=tuple(locations),
        details="\n".join(details),
    )


def _failed_ranks(finding: Finding) -> list[RankOutcome]:
    """If the ranks' errors differ, each row has its own as a note."""
    failed = _RANKS_FAILED.match(finding.message)
    if failed is None:
        return []
    errors = dict.fromkeys(_numbers(failed[1]), failed[2])
    if finding.locations and finding.locations[0].note and failed[2].endswith(finding.locations[0].note):
        for at in finding.locations[1:]:
            if at.rank is not None and at.note:
                errors[at.rank] = at.note
    return [RankOutcome(rank, "failed", error, (error,)) for rank, error in errors.items()]


def _ranks_in_footnotes(finding: Finding) -> list[RankOutcome]:
    ranks = []
    for line in finding.details.splitlines():
        if failed := _THEN_FAILED.match(line):
            ranks += [RankOutcome(rank, "failed", "", (failed[2],)) for rank in _numbers(failed[1])]
        elif crashed := _THEN_CRASHED.match(line):
            how = crashed[3] or f"was {crashed[2]}"
            ranks += [RankOutcome(rank, "crashed", how) for rank in _numbers(crashed[1])]
    return ranks


def _numbers(text: str) -> list[int]:
    """Of `0-3, 7`."""
    numbers: list[int] = []
    for part in filter(None, text.split(", ")):
        first, _, last = part.partition("-")
        numbers += range(int(first), int(last or first) + 1)[:_MAX_RANK_RANGE]
    return numbers
