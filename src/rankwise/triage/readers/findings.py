"""Rankwise's own findings as causes."""

import re
import signal
from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from rankwise.records.codes import communication
from rankwise.records.finding import Finding, Location
from rankwise.records.run import RankOutcome
from rankwise.triage.causes import MAX_HEADLINE, MAX_MESSAGE, Cause, Weight, cause_from
from rankwise.triage.readers.tracebacks import Error, TracebackReader

_QUOTED_CHARACTERS = 300
FOOTNOTE = "note: rank"
"""Starts the lines below a traceback that tell how the other ranks ended."""


_FROM_A_BACKEND = re.compile(
    r"DistBackendError|RuntimeError: (?:\[[^\]]*gloo/|ProcessGroup|[nvx]ccl)", re.IGNORECASE
)
_OF_DIFFERENT_CALLS = ("op-mismatch", "order-mismatch", "group-mismatch", "deadlock")
_COMMUNICATION_CODES = frozenset(code.name for code in communication.CODES)


def causes_of_findings(findings: Sequence[Finding], ranks: Sequence[RankOutcome]) -> list[Cause]:
    """One for each finding, and then one for each error of a rank that no finding tells."""
    causes = [_cause_of(finding, ranks) for finding in findings]
    exceptions = [pair for pair in zip(findings, causes, strict=True) if pair[0].code == "rank-failed"]
    is_miscommunication = any(finding.code in _COMMUNICATION_CODES for finding in findings)
    for rank in ranks:
        for error in rank.errors:
            # A backend that is given mismatched calls complains too, if it gets that far.
            is_echo = is_miscommunication and bool(_FROM_A_BACKEND.match(error))
            if not is_echo and (cause := _untold(error, rank.rank, exceptions, ranks)):
                causes.append(cause)
        if _has_untold_crash(rank, findings):
            crash = cause_from(f"error[rank-crashed]: rank {rank.rank} {rank.error}")
            causes.append(replace(crash, weight=Weight.ERROR, ranks=(rank.rank,), is_aftermath=True))
    return causes


def _untold(
    error: str, rank: int, exceptions: Sequence[tuple[Finding, Cause]], ranks: Sequence[RankOutcome]
) -> Cause | None:
    """Ranks that raise one type at one line share a finding, which quotes only the first of them."""
    own = replace(cause_from(error), weight=Weight.ERROR, ranks=(rank,), is_aftermath=True)
    for finding, told in exceptions:
        if rank not in finding.ranks:
            continue
        quoted = cause_from(_quoted_error(finding, ranks))
        has_error_beneath = told.shape != quoted.shape
        if own.headline == quoted.headline or (has_error_beneath and own.shape == quoted.shape):
            return None
        own = replace(own, location=told.location, is_aftermath=own.kind == quoted.kind)
    return own


def _has_untold_crash(rank: RankOutcome, findings: Sequence[Finding]) -> bool:
    """Backends abort a rank whose peer has failed, so an abort after another fault is that fault's."""
    if rank.status != "crashed" or signal.SIGABRT.name in rank.error:
        return False
    return not any(finding.code == "rank-crashed" and rank.rank in finding.ranks for finding in findings)


def _cause_of(finding: Finding, ranks: Sequence[RankOutcome]) -> Cause:
    if finding.code == "rank-failed":
        cause = _exception_in(finding, ranks)
    else:
        headline = finding.headline[:MAX_HEADLINE]
        cause = Cause(headline=headline, message=headline, stack=str(finding)[:MAX_MESSAGE])
    if finding.locations:
        first = finding.locations[0]
        cause = replace(cause, location=Location(first.path, first.line, source=first.source))
    return replace(cause, weight=Weight.ERROR, ranks=_ranks_at_fault(finding))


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
    return cause_from(_quoted_error(finding, ranks))


def _quoted_error(finding: Finding, ranks: Sequence[RankOutcome]) -> str:
    for rank in ranks:
        if rank.rank in finding.ranks:
            for error in (rank.error, *rank.errors):
                if _is_quoted(error, finding.message):
                    return error
    return finding.message


def _ranks_at_fault(finding: Finding) -> tuple[int, ...]:
    """A finding names every rank that it involves. One that alone made its call is the one at fault."""
    calls: dict[int, Location] = {}
    for at in finding.locations:
        if at.rank is not None:
            calls.setdefault(at.rank, at)
    if finding.code == "missing-rank" and calls and (first := finding.locations[0]).note:
        callers = tuple(rank for rank, at in calls.items() if at.note == first.note)
        absent = tuple(rank for rank in finding.ranks if rank not in callers)
        return callers if len(callers) == 1 else absent or finding.ranks
    if finding.code in _OF_DIFFERENT_CALLS and len(calls) > 2:
        ranks_by_line: dict[tuple[str, int], list[int]] = defaultdict(list)
        for rank, at in calls.items():
            ranks_by_line[at.path, at.line].append(rank)
        fewest = min(ranks_by_line.values(), key=len)
        if len(ranks_by_line) == 2 and len(fewest) == 1:
            return tuple(fewest)
    return finding.ranks


def _is_quoted(error: str, text: str) -> bool:
    start = error.partition("\n")[0][:_QUOTED_CHARACTERS]
    return bool(start) and start in text
