"""The last word on a user's job: what its ranks did, and whether that is evidence enough for a pass."""

import dataclasses

from rankwise.instruments.evidence import enforce, nothing_checked
from rankwise.session.drivers import canary
from rankwise.session.job import Job
from rankwise.session.supervisor.blame import Verdict, judge
from rankwise.session.supervisor.result import Result


def conclude(job: Job, result: Result, *, with_budget: bool = False) -> Verdict:
    """`with_budget`: the job has a memory budget, so the tracker must prove itself too."""
    verdict = judge(result)
    proof = canary.prove(job.scope, with_budget=with_budget)
    findings = [*verdict.findings, *proof.findings]
    # Ranks that ended early had no chance to do more, and those that are killed on purpose tell no counts.
    if not verdict.failed and verdict.skip is None and not proof.findings and not job.may_crash:
        findings += nothing_checked(result.checked, job.scope, is_device_named=job.is_device_named)
    verdict = dataclasses.replace(
        verdict, findings=enforce(findings, strict=job.strict), checked=verdict.checked + proof.checked
    )
    return dataclasses.replace(verdict, skip=None) if verdict.failed else verdict
