"""The failures in a run record."""

from msgspec.structs import replace

from rankwise.records.run import Outcome, Run
from rankwise.triage.causes import Cause
from rankwise.triage.readers.findings import causes_of_findings
from rankwise.triage.readers.scanner import causes_in
from rankwise.triage.results import Failure, Results

_NO_TESTS_COLLECTED = 5


def causes_of_outcome(outcome: Outcome) -> list[Cause]:
    if errors := [finding for finding in outcome.findings if finding.severity == "error"]:
        return causes_of_findings(errors, outcome.ranks)
    causes = causes_in(outcome.traceback, outcome.output, outcome.message)
    return [replace(cause, location=cause.location or outcome.location) for cause in causes]


def add_run(run: Run, results: Results) -> None:
    results.environment, results.outcomes, results.has_test_run = run.environment, run.outcomes, True
    last_attempts: dict[str, int] = {}
    for outcome in run.outcomes:
        last_attempts[outcome.test] = max(outcome.attempt, last_attempts.get(outcome.test, 0))
    for outcome in run.outcomes:
        if outcome.attempt == last_attempts[outcome.test] or outcome.status in ("failed", "error"):
            _add_outcome(outcome, results, is_last=outcome.attempt == last_attempts[outcome.test])
    results.passed_on_retry.update(
        test for test, attempt in last_attempts.items() if attempt and results.statuses.get(test) == "passed"
    )
    _check_ending(run, results)


def _add_outcome(outcome: Outcome, results: Results, *, is_last: bool) -> None:
    test, subtest, device = outcome.test, outcome.subtest, outcome.device
    if outcome.status == "xfailed":
        results.add_expected_failure(test, outcome.message, subtest, device)
    elif outcome.status == "skipped":
        if is_last and not subtest:
            results.add_skip(test, outcome.message, device)
    elif is_last:
        results.add_status(test, outcome.status, device)
    if outcome.status in ("failed", "error"):
        in_collection = outcome.status == "error" and "::" not in test
        for cause in causes_of_outcome(outcome):
            results.add_failure(
                Failure(test=test, subtest=subtest, device=device, cause=cause, in_collection=in_collection)
            )


def _check_ending(run: Run, results: Results) -> None:
    if run.exit_status is None:
        after = f" after {run.outcomes[-1].test}" if run.outcomes else ""
        results.add_gap(f"the record ends{after}, before the run does")
        return
    for finding in run.findings:
        results.add_run_finding(finding.code, finding.message)
    if run.findings:
        return
    has_failed = any(status in ("failed", "error") for status in results.statuses.values())
    is_explained = run.exit_status in (0, _NO_TESTS_COLLECTED) or (run.exit_status == 1 and has_failed)
    if not is_explained and not any(failure.in_collection for failure in results.failures):
        results.add_gap(f"the run ended with status {run.exit_status}, which its tests do not explain")
