"""Findings as lines for a terminal, as GitHub annotations and as SARIF."""

import os
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from urllib.parse import quote

import msgspec

from rankwise.lint.results import LintFinding
from rankwise.records.codes.lint import CODES
from rankwise.records.finding import Location, short_path
from rankwise.records.record_file import encode
from rankwise.support.text import as_plain_text

_SARIF_SCHEMA = "https://json.schemastore.org/sarif-2.1.0.json"


def text_lines(finding: LintFinding, *, with_hint: bool) -> Iterator[str]:
    at = finding.locations[0]
    mark = "[*] " if finding.fix == "safe" else ""
    headline = f"{finding.severity}[{finding.code}]: {mark}{finding.message}"
    yield f"{short_path(at.path)}:{at.line}:{at.column}: {headline}".replace("\n", "\\n")
    if with_hint and finding.hint and finding.fix != "safe":
        yield f"  hint: {finding.hint}"


def github_line(finding: LintFinding) -> str:
    at = finding.locations[0]
    fields = {
        "title": f"rankwise ({finding.code})",
        "file": short_path(at.path),
        "line": at.line,
        "col": at.column,
    }
    properties = ",".join(
        f"{name}={_escape(str(value)).replace(':', '%3A').replace(',', '%2C')}"
        for name, value in fields.items()
    )
    return f"::{finding.severity} {properties}::{_escape(_full_message(finding))}"


def _escape(text: str) -> str:
    return as_plain_text(text).replace("%", "%25").replace("\n", "%0A")


def _full_message(finding: LintFinding) -> str:
    return f"{finding.message}\n{finding.hint}".strip()


def sarif(findings: Sequence[LintFinding]) -> str:
    rules = [
        {
            "id": code.name,
            "shortDescription": {"text": code.summary},
            "fullDescription": {"text": code.cause},
            "help": {"text": code.remedy},
        }
        for code in CODES
    ]
    results = [
        {
            "ruleId": finding.code,
            "level": finding.severity,
            "message": {"text": _full_message(finding)},
            "locations": [_sarif_location(finding.locations[0])],
            "relatedLocations": [_sarif_location(at) for at in finding.locations[1:]],
        }
        for finding in findings
    ]
    tool = {"driver": {"name": "rankwise", "version": version("rankwise"), "rules": rules}}
    run = {"tool": tool, "columnKind": "unicodeCodePoints", "results": results}
    return msgspec.json.format(encode({"$schema": _SARIF_SCHEMA, "version": "2.1.0", "runs": [run]})).decode()


def _sarif_location(at: Location) -> dict[str, object]:
    path = Path(short_path(at.path))
    uri = path.as_uri() if path.is_absolute() else quote(os.fsencode(path))
    region = {"startLine": at.line, "startColumn": at.column}
    return {"physicalLocation": {"artifactLocation": {"uri": uri}, "region": region}}
