"""Rankwise's own findings as causes."""

from collections.abc import Sequence

from msgspec.structs import replace

from rankwise.records.finding import Finding, Location
from rankwise.records.run import RankOutcome
from rankwise.triage.causes import MAX_HEADLINE, MAX_MESSAGE, Cause, Weight, cause_from
from rankwise.triage.readers.tracebacks import Error, TracebackReader

_QUOTED_CHARACTERS = 300
FOOTNOTE = "note: rank"
"""Starts the lines below a traceback that tell how the other ranks ended."""


def causes_of_findings(findings: Sequence[Finding], ranks: Sequence[RankOutcome]) -> list[Cause]:
    return [_cause_of(finding, ranks) for finding in findings]


def _cause_of(finding: Finding, ranks: Sequence[RankOutcome]) -> Cause:
    if finding.code == "rank-failed":
        cause = _exception_in(finding, ranks)
    else:
        headline = finding.headline[:MAX_HEADLINE]
        cause = Cause(headline=headline, message=headline, stack=str(finding)[:MAX_MESSAGE])
    if finding.locations:
        first = finding.locations[0]
        cause = replace(cause, location=Location(first.path, first.line, source=first.source))
    return replace(cause, weight=Weight.ERROR, ranks=finding.ranks)


def _exception_in(finding: Finding, ranks: Sequence[RankOutcome]) -> Cause:
    """The traceback has the error beneath the one that the rank ended with."""
    errors: list[Error] = []
    reader = TracebackReader(errors.append, None)
    for line in finding.details.splitlines():
        if not line.startswith(FOOTNOTE):
            reader.feed(line)
    causes = [error.freeze() for error in errors if not error.is_replaced]
    if causes:
        return max(causes, key=lambda cause: cause.weight)
    for rank in ranks:
        if rank.rank in finding.ranks and _is_quoted(rank.error, finding.message):
            return cause_from(rank.error)
    return cause_from(finding.message)


def _is_quoted(error: str, text: str) -> bool:
    start = error.partition("\n")[0][:_QUOTED_CHARACTERS]
    return bool(start) and start in text
