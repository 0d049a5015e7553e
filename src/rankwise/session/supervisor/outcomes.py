"""Turns a job's verdict into the outcome that is stored."""

from collections.abc import Sequence

from msgspec.structs import replace

from rankwise.records.finding import Finding
from rankwise.records.run import Attachment, Outcome
from rankwise.session.job import Job
from rankwise.session.supervisor.blame import Verdict
from rankwise.session.supervisor.result import Result


def to_outcome(test: str, job: Job, result: Result, verdict: Verdict) -> Outcome:
    outcome = outcome_of_findings(test, job.device.name, verdict.findings, result.attachments)
    cause = next((finding for finding in verdict.findings if finding.severity == "error"), None)
    if cause is None and verdict.skip:
        outcome = replace(outcome, status="skipped", message=verdict.skip.reason)
    elif cause is not None and cause.code == "rank-failed" and not result.child_casualties:
        errors = {state.rank: state.error for state in verdict.ranks}  # A dry run leaves most ranks out.
        outcome = replace(outcome, message=errors.get(cause.ranks[0]) or cause.headline)
    output = result.transcript.text("stdout") + result.transcript.text("stderr")
    return replace(outcome, duration=result.duration, ranks=verdict.ranks, output=output)


def outcome_of_findings(
    test: str, device: str, findings: Sequence[Finding], attachments: Sequence[Attachment]
) -> Outcome:
    """What findings alone tell, which is all there is for processes that were no job of ours."""
    errors = [finding for finding in findings if finding.severity == "error"]
    return Outcome(
        test=test,
        status="failed" if errors else "passed",
        device=device,
        message=errors[0].headline if errors else "",
        location=next((at for finding in errors for at in finding.locations), None),
        traceback="\n\n".join(map(str, errors)),
        findings=tuple(findings),
        attachments=tuple(attachments),
    )
