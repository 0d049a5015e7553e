"""From results to groups and findings."""

from collections import Counter
from collections.abc import Iterator, Sequence

from rankwise.records.finding import Finding
from rankwise.records.group import Triage
from rankwise.records.run import Outcome, Run
from rankwise.triage.differences import find_differences
from rankwise.triage.gate import check_runs
from rankwise.triage.grouping import describe, gather
from rankwise.triage.judging import Context, Judge
from rankwise.triage.readers.record import add_run
from rankwise.triage.results import Results
from rankwise.triage.skips import gather_skips


def triage(inputs: Sequence[Results], context: Context) -> Triage:
    return Triage(
        groups=tuple(map(describe, gather(Judge(inputs, context).judge_all()))),
        findings=tuple(dict.fromkeys(check_runs(inputs, context))),
        counts=dict(sum((results.counts for results in inputs), Counter[str]())),
        skips=tuple(gather_skips(inputs)),
        differences=tuple(find_differences(inputs)),
    )


def results_of(run: Run, source: str) -> Results:
    results = Results(source)
    add_run(run, results)
    return results


def findings_of(found: Triage) -> Iterator[Finding]:
    """Each new group as a finding, and then the run's own."""
    for group in found.groups:
        if group.status == "new":
            locations = (group.location,) if group.location else ()
            yield Finding(code="new-failure", message=group.cause, ranks=group.ranks, locations=locations)
    yield from found.findings


def json_fields_of(found: Triage) -> dict[str, object]:
    return {name: getattr(found, name) for name in ("differences", "groups", "counts", "skips")}


def outcomes_of(results: Results) -> list[Outcome]:
    """A record's own outcomes, or as much of them as a log or a JUnit file tells."""
    if results.outcomes:
        return results.outcomes
    causes = {failure.test: failure.cause for failure in results.failures}
    return [
        Outcome(test=test, status=status, message=cause.message, traceback=cause.stack)
        if (cause := causes.get(test))
        else Outcome(test=test, status=status)
        for test, status in results.statuses.items()
    ]
