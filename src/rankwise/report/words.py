"""A triage in plain words, for the terminal and for headings."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from rankwise.records.finding import Location, name_ranks, short_path
from rankwise.records.group import Difference, Group, Skips, Triage
from rankwise.support.text import count_of

_MAX_TESTS = 5
_MAX_DIFFERENCES = 50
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
    yield from _cause_lines(group.status, group.cause, group.location)
    if group.ranks:
        yield f"  at fault: {name_ranks(group.ranks)}"
    yield f"  labels: {', '.join(group.labels.words)}"
    yield from (f"  issue: {issue}" for issue in group.issues)
    yield from (f"  evidence: {remark}" for remark in group.evidence)
    yield from (f"  compare {duplicate.issue}: {duplicate.reason}" for duplicate in group.duplicates)
    yield from _test_lines(group.tests, all_tests=all_tests)


def differences_heading(differences: Sequence[Difference]) -> str:
    """Holds none of the user's text."""
    tests = count_of(sum(len(difference.tests) for difference in differences), "test")
    return f"Verdicts differ between devices in {tests}, for {count_of(len(differences), 'cause')}"


def verdicts_by_device(difference: Difference) -> str:
    return ", ".join(f"{status} on {device}" for device, status in difference.verdicts.items())


def difference_paragraphs(differences: Sequence[Difference], *, everything: bool) -> Iterator[str]:
    shown = differences if everything else differences[:_MAX_DIFFERENCES]
    for difference in shown:
        lines = [
            *_cause_lines(verdicts_by_device(difference), difference.cause, difference.location),
            *(f"  evidence: {remark}" for remark in difference.evidence),
            *_test_lines(difference.tests, all_tests=everything),
        ]
        yield paragraph(lines)
    if len(shown) < len(differences):
        yield f"and {count_of(len(differences) - len(shown), 'more cause')}; -v lists them\n"


def paragraph(lines: Iterable[str]) -> str:
    """One line each, so that a test's name cannot pose as a line of ours or as a CI command."""
    return "\n".join(" ".join(line.splitlines()) for line in lines) + "\n"


def _cause_lines(label: str, cause: str, at: Location | None) -> Iterator[str]:
    yield f"{label}: {cause if len(cause) <= _MAX_CAUSE else f'{cause[:_MAX_CAUSE]}...'}"
    if at is not None:
        yield f"  at {short_path(at.path)}:{at.line}  {at.source}".rstrip()


def _test_lines(tests: Sequence[str], *, all_tests: bool) -> Iterator[str]:
    shown = tests if all_tests else tests[:_MAX_TESTS]
    yield f"  {count_of(len(tests), 'test')}:" if shown else "  outside any test"
    yield from (f"    {test}" for test in shown)
    if len(shown) < len(tests):
        yield f"    and {len(tests) - len(shown):,} more"
