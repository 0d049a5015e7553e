"""Turns a job's verdict into the outcome that is stored."""

from collections.abc import Sequence

from rankwise.records.finding import Finding
from rankwise.records.run import Attachment, Outcome
from rankwise.session.job import Job
from rankwise.session.supervisor.blame import Verdict
from rankwise.session.supervisor.result import Result


def to_outcome(test: str, job: Job, result: Result, verdict: Verdict) -> Outcome:
    errors = [finding for finding in verdict.findings if finding.severity == "error"]
    message = verdict.skip.reason if verdict.skip else ""
    if errors:
        cause = errors[0]
        is_of_a_rank = cause.code == "rank-failed" and not result.child_casualties
        message = verdict.ranks[cause.ranks[0]].error if is_of_a_rank else ""
        message = message or cause.headline
    return Outcome(
        test=test,
        status="failed" if errors else "skipped" if verdict.skip else "passed",
        duration=result.duration,
        device=job.device.name,
        ranks=verdict.ranks,
        message=message,
        location=next((at for finding in errors for at in finding.locations), None),
        traceback="\n\n".join(map(str, errors)),
        output=result.transcript.text("stdout") + result.transcript.text("stderr"),
        findings=tuple(verdict.findings),
        attachments=tuple(result.attachments),
    )


def outcome_of_findings(
    test: str, device: str, findings: Sequence[Finding], attachments: Sequence[Attachment]
) -> Outcome:
    """For processes that were no job of ours."""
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
