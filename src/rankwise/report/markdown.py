"""Markdown for CI and for issue trackers. Other people's text goes only into code spans and blocks."""

import re
from collections.abc import Iterable, Iterator, Sequence

from rankwise.records.finding import name_ranks
from rankwise.records.group import Difference, Group, Triage
from rankwise.report.words import (
    DEVICE_LIMITS,
    differences_heading,
    in_reading_order,
    skips_line,
    verdict_of,
    verdicts_by_device,
)
from rankwise.support.text import as_plain_text, count_of

_MAX_GROUPS = 50
_MAX_SUMMARY_TESTS = 10
_MAX_ISSUE_TESTS = 200
_MAX_TITLE = 100
_MAX_SPAN = 300


def code(text: str) -> str:
    line = " ".join(as_plain_text(text).split())
    ticks = "`" * (_longest_run_of_ticks(line) + 1)
    return f"{ticks} {line} {ticks}" if "`" in line or not line else f"{ticks}{line}{ticks}"


def block(text: str, language: str = "text") -> str:
    fence = "`" * max(3, _longest_run_of_ticks(text) + 1)
    return f"{fence}{language}\n{as_plain_text(text)}\n{fence}"


def summary(triage: Triage) -> str:
    """Small enough for a job summary, however large the run."""
    parts = [f"## Rankwise: {verdict_of(triage)}"]
    if triage.counts:
        parts.append(
            ", ".join(f"{count:,} {status}" for status, count in sorted(triage.counts.items())) + "."
        )
    parts += _differences(triage.differences)
    findings = sorted(triage.findings, key=lambda finding: finding.severity != "error")
    parts += [block(str(finding)) for finding in findings[:_MAX_GROUPS]]
    ordered = in_reading_order(triage.groups)
    first_limit = next((group for group in ordered if group.is_device_limit), None)
    if triage.differences and ordered:
        parts.append("## All failures by cause")
    for group in ordered[:_MAX_GROUPS]:
        if group is first_limit:
            parts.append(f"## {DEVICE_LIMITS}")
        parts += [f"### {group.status}: {code(_cut(group.cause, _MAX_SPAN))}", "\n".join(_facts(group))]
        if group.tests:
            parts.append(block(_cases(group.tests, _MAX_SUMMARY_TESTS)))
    if len(ordered) > _MAX_GROUPS:
        parts.append(f"And {count_of(len(ordered) - _MAX_GROUPS, 'more group')}.")
    if triage.skips:
        parts += ["## Skipped", block("\n".join(map(skips_line, triage.skips[:_MAX_GROUPS])))]
    return "\n\n".join(parts) + "\n"


def issue_draft(group: Group) -> str:
    """`rankwise known import` reads its list of cases back."""
    parts = [f"# {code(_cut(group.cause, _MAX_TITLE))}", "\n".join(_facts(group))]
    if group.tests:
        parts += ["## Cases", block(f"Cases:\n{_cases(group.tests, _MAX_ISSUE_TESTS)}")]
    parts += ["## Error", block(group.details or group.cause)]
    if group.reproduce:
        parts += ["## To reproduce", block(group.reproduce, "sh")]
    parts += ["## Environment", "\n".join(_environment(group)) or "The file that was triaged does not say."]
    return "\n\n".join(parts) + "\n"


def _differences(differences: Sequence[Difference]) -> Iterator[str]:
    if differences:
        yield f"## {differences_heading(differences)}"
    for difference in differences[:_MAX_GROUPS]:
        yield f"### {code(_cut(difference.cause, _MAX_SPAN))}"
        facts = [code(verdicts_by_device(difference))]
        if at := difference.location:
            facts.append(f"Raised at {code(f'{at.path}:{at.line}')}")
        facts += [f"Evidence: {code(_cut(remark, _MAX_SPAN))}" for remark in difference.evidence]
        yield "\n".join(f"- {fact}" for fact in facts)
        yield block(_cases(difference.tests, _MAX_SUMMARY_TESTS))
    if len(differences) > _MAX_GROUPS:
        yield f"And {count_of(len(differences) - _MAX_GROUPS, 'more cause')}."


def _facts(group: Group) -> Iterator[str]:
    at_fault = f", {name_ranks(group.ranks)} at fault" if group.ranks else ""
    yield f"- {count_of(len(group.tests), 'test') if group.tests else 'Outside any test'}{at_fault}"
    if group.location:
        yield f"- Raised at {code(f'{group.location.path}:{group.location.line}')}"
    yield f"- Labels: {_codes(group.labels.words)}"
    if group.issues:
        yield f"- Tracked in {_codes(group.issues)}"
    for remark in group.evidence:
        yield f"- Evidence: {code(_cut(remark, _MAX_SPAN))}"
    for duplicate in group.duplicates:
        yield f"- Compare {code(duplicate.issue)}: {code(_cut(duplicate.reason, _MAX_SPAN))}"


def _environment(group: Group) -> Iterator[str]:
    environment = group.environment
    facts = {
        "Device": ", ".join(group.labels.device),
        "torch": environment.torch,
        "Python": environment.python,
        "Platform": environment.platform,
        "Rankwise": environment.rankwise,
        "Started": environment.started,
    }
    return (f"- {name}: {code(value)}" for name, value in facts.items() if value)


def _cases(tests: Sequence[str], limit: int) -> str:
    more = [f"... and {len(tests) - limit:,} more"] if len(tests) > limit else []
    return "\n".join([*(_cut(test, 2 * _MAX_SPAN) for test in tests[:limit]), *more])


def _codes(texts: Iterable[str]) -> str:
    return ", ".join(map(code, texts))


def _cut(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}..."


def _longest_run_of_ticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
