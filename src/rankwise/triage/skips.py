"""Puts skipped tests together by their reason."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from rankwise.records.group import Skips
from rankwise.triage.causes import headline_of, shape_of
from rankwise.triage.labels import is_device_limit
from rankwise.triage.results import Results

_NO_REASON = "the file gives no reason"


def gather_skips(inputs: Sequence[Results]) -> list[Skips]:
    """Reasons that differ only in their numbers are one."""
    counts: Counter[str] = Counter()
    reasons: dict[str, str] = {}
    tests: dict[str, list[str]] = defaultdict(list)
    for results in inputs:
        for given, count, test in _skips_in(results):
            reason = headline_of(given) or _NO_REASON
            shape = shape_of(reason)
            reasons.setdefault(shape, reason)
            counts[shape] += count
            if test:
                tests[shape].append(test)
    gathered = []
    for shape, count in counts.most_common():
        reason = reasons[shape]
        gathered.append(
            Skips(
                reason=reason, count=count, tests=tuple(tests[shape]), is_device_limit=is_device_limit(reason)
            )
        )
    return gathered


def _skips_in(results: Results) -> list[tuple[str, int, str]]:
    """Each reason, how many it stands for, and the test. A log's summary has the reasons uncut."""
    skips = [(reason, count, "") for reason, count in results.summarized_skips.items()]
    if not skips:
        for test, status in results.statuses.items():
            if status == "skipped":
                skips.append((results.skip_reasons.get(test, ""), 1, test))
    rest = results.counts["skipped"] - sum(count for _, count, _ in skips)
    return [*skips, ("", rest, "")] if rest > 0 else skips
