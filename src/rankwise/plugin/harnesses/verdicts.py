"""Turns what the ranks did into what another harness's test raises and reports."""

import unittest

import pytest
from msgspec.structs import replace

from rankwise.plugin.harnesses.task import BEGAN, EXITED
from rankwise.records.finding import Finding, FindingError, name_ranks
from rankwise.records.run import Outcome
from rankwise.session.supervisor.blame import Verdict
from rankwise.session.supervisor.result import Result


def omissions(result: Result, first_rank_status: int | None) -> list[Finding]:
    """What is still wrong when no rank has failed."""
    if absent := tuple(state.rank for state in result.ranks if not state.values(BEGAN)):
        message = f"{name_ranks(absent)} ended before the test began"
        return [Finding(code="missing-rank", message=message, ranks=absent)]
    first = result.ranks[0]
    status = next(iter(first.values(EXITED)), first.exit_status)
    if first_rank_status not in (None, status):
        message = f"rank 0 exited with status {status}, and the test expects {first_rank_status}"
        return [Finding(code="rank-crashed", message=message, ranks=(0,))]
    return []


def raise_unless_passed(verdict: Verdict) -> None:
    __tracebackhide__ = True
    if verdict.failed:
        raise FindingError(*(finding for finding in verdict.findings if finding.severity == "error"))
    if verdict.skip is not None and verdict.skip.is_expected_failure:
        pytest.xfail(verdict.skip.reason)
    if verdict.skip is not None:
        raise unittest.SkipTest(verdict.skip.reason)


def merged(outcomes: list[Outcome]) -> Outcome:
    """A test may launch several times, and goes no further than the first launch that does not pass."""
    *earlier, last = outcomes
    findings = list(last.findings)
    for outcome in earlier:
        findings += outcome.findings
    traceback = last.traceback
    if earlier:
        traceback += f"\n  note: at world size {len(last.ranks)}, after {len(earlier)} runs that passed"
    return replace(last, findings=tuple(dict.fromkeys(findings)), traceback=traceback)
