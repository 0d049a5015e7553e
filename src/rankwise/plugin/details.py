"""What Rankwise adds to a pytest report, in a form that xdist carries."""

import msgspec
import pytest

from rankwise.records.checked import Checked
from rankwise.records.finding import Finding, Location
from rankwise.records.run import Attachment, RankOutcome

_ATTRIBUTE = "rankwise"


class Details(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    device: str = ""
    ranks: tuple[RankOutcome, ...] = ()
    message: str = ""
    location: Location | None = None
    findings: tuple[Finding, ...] = ()
    attachments: tuple[Attachment, ...] = ()
    checked: Checked | None = None
    """On one report of each test that asked for ranks, even if it got none."""
    notes: tuple[str, ...] = ()
    """Lines for the end of the run, each shown once."""


def set_details(report: pytest.TestReport | pytest.CollectReport, details: Details) -> None:
    setattr(report, _ATTRIBUTE, msgspec.to_builtins(details))


def get_details(report: pytest.TestReport | pytest.CollectReport) -> Details | None:
    fields = getattr(report, _ATTRIBUTE, None)
    return None if fields is None else msgspec.convert(fields, Details)
