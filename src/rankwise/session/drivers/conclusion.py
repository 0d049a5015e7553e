"""The last word on a user's job: what its ranks did, and whether that is evidence enough for a pass."""

import dataclasses
from collections.abc import Sequence

from msgspec.structs import replace

from rankwise.instruments.evidence import OWN_RANKS_ADVICE, enforce, nothing_checked
from rankwise.instruments.scope import Scope
from rankwise.records.checked import Checked
from rankwise.records.finding import Finding, has_error
from rankwise.session import event_log
from rankwise.session.drivers import canary
from rankwise.session.job import Job
from rankwise.session.supervisor.blame import Verdict, judge
from rankwise.session.supervisor.result import Result
from rankwise.session.watched.line import own_line


def conclude(
    job: Job, result: Result, *, with_budget: bool = False, earlier: Sequence[Finding] = ()
) -> Verdict:
    """`with_budget`: the job has a memory budget, so the tracker must prove itself too.

    `earlier` are the warnings about attempts that failed before this one.
    """
    verdict = judge(result)
    proof = canary.prove(job.scope, with_budget=with_budget)
    findings = [*verdict.findings, *proof.findings, *earlier]
    if job.is_script and job.size == 1 and result.checked.libraries and not result.checked.calls:
        findings = [_with_advice_on_own_ranks(one, result.checked.libraries[0]) for one in findings]
    is_measured = with_budget or job.track_memory
    # Ranks that ended early had no chance to do more, and those that are killed on purpose tell no counts.
    if not verdict.failed and verdict.skip is None and not proof.findings and not job.may_crash:
        # A rank and the one child that it starts are not two ranks that should have met.
        peers = replace(result.checked, ranks=max(job.size, result.checked.ranks - job.size))
        findings += nothing_checked(
            peers, job.scope, is_device_named=job.is_device_named, is_measured=is_measured
        )
    verdict = dataclasses.replace(
        verdict, findings=enforce(findings, strict=job.strict), checked=verdict.checked + proof.checked
    )
    _tell_overseer(verdict.checked)
    return dataclasses.replace(verdict, skip=None) if verdict.failed else verdict


def conclude_watched(
    scope: Scope, findings: list[Finding], checked: Checked, *, strict: bool, is_device_named: bool
) -> tuple[list[Finding], Checked]:
    """The same for processes that an overseer has watched."""
    proof = canary.prove(scope)
    findings = [*findings, *proof.findings]
    if not has_error(findings):
        findings += nothing_checked(checked, scope, is_device_named=is_device_named)
    _tell_overseer(checked)
    return enforce(findings, strict=strict), checked + proof.checked


def _tell_overseer(checked: Checked) -> None:
    """For pytest beneath `rankwise exec`, which does not see the ranks of a supervisor."""
    if line := own_line():
        line.say(event_log.Supervised(checked))


def _with_advice_on_own_ranks(finding: Finding, library: str) -> Finding:
    if finding.code != "rank-failed" or finding.hint:
        return finding
    hint = f"{library} takes this process for the only rank of a torchrun. {OWN_RANKS_ADVICE}"
    return replace(finding, hint=hint)
