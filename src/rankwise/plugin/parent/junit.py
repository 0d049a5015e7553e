"""Adds to pytest's JUnit file what belongs to no test."""

import os
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

import pytest

from rankwise.records.finding import Finding
from rankwise.records.run import JUNIT_OWNER
from rankwise.support.errors import UsageError
from rankwise.support.files import write_atomically
from rankwise.support.text import as_plain_text


def junit_path(config: pytest.Config, given: str | None) -> Path | None:
    if not given:
        return None
    return config.invocation_params.dir / os.path.expanduser(os.path.expandvars(given))


def add_to_junit(path: Path, errors: Sequence[Finding], remarks: Sequence[Finding]) -> None:
    """An error is a case of its own, which every viewer shows. A remark is a property of the suite."""
    try:
        root = ElementTree.parse(path).getroot()
    except (OSError, ElementTree.ParseError) as error:
        raise UsageError(f"cannot add to {path}: {error}") from error
    suite = next(root.iter("testsuite"))
    for finding in errors:
        case = ElementTree.SubElement(suite, "testcase", classname=JUNIT_OWNER, name=finding.code, time="0")
        ElementTree.SubElement(case, "error", message=as_plain_text(finding.message))
        for total in ("tests", "errors"):
            suite.set(total, str(int(suite.get(total, "0")) + 1))
    for finding in remarks:
        name, value = f"{JUNIT_OWNER}.{finding.code}", as_plain_text(finding.message)
        ElementTree.SubElement(_properties_of(suite), "property", name=name, value=value)
    write_atomically(path, ElementTree.tostring(root, encoding="utf-8", xml_declaration=True))


def _properties_of(suite: ElementTree.Element) -> ElementTree.Element:
    properties = suite.find("properties")
    if properties is None:
        properties = ElementTree.Element("properties")
        suite.insert(0, properties)
    return properties
