"""A triage in plain words, for the terminal and for headings."""

from collections import Counter
from collections.abc import Iterable, Iterator

from rankwise.records.finding import name_ranks, short_path
from rankwise.records.group import Group, Skips, Triage
from rankwise.support.text import count_of

_MAX_TESTS = 5
_MAX_CAUSE = 300
_DEVICE_LIMIT = "beyond the virtual device"

DEVICE_LIMITS = "What the virtual device lacks. These are not bugs of yours, but the tests have not passed"


def verdict_of(triage: Triage) -> str:
    """Holds none of the user's text."""
    statuses = Counter(_kind_of(group) for group in triage.groups)
    new = statuses.pop("new", 0)
    if new:
        lead = count_of(new, "new cause") + " of failure"
    elif statuses[_DEVICE_LIMIT]:
        lead = "some tests need what the virtual device lacks"
    elif triage.is_red:
        lead = "no new failure, but the run cannot be trusted"
    elif statuses["infrastructure"]:
        lead = "the infrastructure failed, so run the job again"
    else:
        lead = "no new failures" if statuses else "no failures"
    others = ", ".join(f"{number:,} {status}" for status, number in sorted(statuses.items()))
    return f"{lead} ({'also ' if new else ''}{others})" if others else lead


def _kind_of(group: Group) -> str:
    return _DEVICE_LIMIT if group.is_device_limit and group.status == "new" else group.status


def in_reading_order(groups: Iterable[Group]) -> list[Group]:
    """New failures first, and what the virtual device lacks last."""
    return sorted(groups, key=lambda group: (group.is_device_limit, group.status != "new"))


def skips_line(skips: Skips) -> str:
    why = " for what the virtual device lacks" if skips.is_device_limit else ""
    return f"{skips.count:,} skipped{why}: {skips.reason[:_MAX_CAUSE]}"


def group_lines(group: Group, *, all_tests: bool) -> Iterator[str]:
    cause = group.cause if len(group.cause) <= _MAX_CAUSE else f"{group.cause[:_MAX_CAUSE]}..."
    yield f"{group.status}: {cause}"
    if at := group.location:
        yield f"  at {short_path(at.path)}:{at.line}  {at.source}".rstrip()
    if group.ranks:
        yield f"  at fault: {name_ranks(group.ranks)}"
    yield f"  labels: {', '.join(group.labels.words)}"
    yield from (f"  issue: {issue}" for issue in group.issues)
    yield from (f"  evidence: {remark}" for remark in group.evidence)
    yield from (f"  compare {duplicate.issue}: {duplicate.reason}" for duplicate in group.duplicates)
    shown = group.tests if all_tests else group.tests[:_MAX_TESTS]
    yield f"  {count_of(len(group.tests), 'test')}:" if shown else "  outside any test"
    yield from (f"    {test}" for test in shown)
    if len(shown) < len(group.tests):
        yield f"    and {len(group.tests) - len(shown):,} more"
