"""The table that `rankwise doctor` prints, and the findings that go with it."""

from collections.abc import Mapping, Sequence

from rankwise.records.capabilities import Capabilities
from rankwise.records.finding import Finding

_HAPPENINGS = {"wrong": "does the wrong thing with no error", "crashes": "crashes", "hangs": "hangs"}


def capability_table(capabilities: Capabilities, topics: Mapping[str, Sequence[str]]) -> str:
    found = {capability.name: capability for capability in capabilities.probed}
    width = max(map(len, found))
    lines = []
    for topic, names in topics.items():
        rows = [found[name] for name in names if name in found]
        lines += [f"\n{topic}"] if rows else []
        lines += [f"  {row.name:<{width}}  {row.support:<11}  {row.detail}".rstrip() for row in rows]
    return "\n".join(lines)


def capability_findings(capabilities: Capabilities) -> list[Finding]:
    where = f"{capabilities.device} ({capabilities.backend})"
    findings = []
    for capability in capabilities.probed:
        if capability.name == "all_reduce" and capability.support != "works":
            message = f"all_reduce does not work on {where}: {capability.detail}"
            findings.append(Finding(code="broken-backend", message=message))
        elif capability.is_unsafe:
            message = f"{capability.name} {_HAPPENINGS[capability.support]} on {where}"
            findings.append(Finding(code="unsafe-feature", severity="warning", message=message))
    return findings
