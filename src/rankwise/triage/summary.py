"""From results to groups and findings."""

from collections import Counter
from collections.abc import Sequence

from rankwise.records.group import Triage
from rankwise.records.run import Run
from rankwise.triage.gate import check_runs
from rankwise.triage.grouping import describe, gather
from rankwise.triage.judging import Context, Judge
from rankwise.triage.readers.record import add_run
from rankwise.triage.results import Results


def triage(inputs: Sequence[Results], context: Context) -> Triage:
    return Triage(
        groups=tuple(map(describe, gather(Judge(inputs, context).judge_all()))),
        findings=tuple(dict.fromkeys(check_runs(inputs, context))),
        counts=dict(sum((results.counts for results in inputs), Counter[str]())),
    )


def results_of(run: Run, source: str) -> Results:
    results = Results(source)
    add_run(run, results)
    return results
