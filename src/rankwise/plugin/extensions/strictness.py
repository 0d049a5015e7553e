"""`--rankwise-strict` for warnings that come from pytest's own process, such as a plain test's tracker.

Those of a job's ranks are errors already when they get here.
"""

from collections.abc import Generator

import pytest
from msgspec.structs import replace

from rankwise.instruments.evidence import enforce
from rankwise.plugin import internals
from rankwise.plugin.details import get_details, set_details
from rankwise.plugin.options import read_options
from rankwise.support.text import as_plain_text


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    details = get_details(report)
    if details is None or not details.findings or not report.passed or not read_options(item.config).strict:
        return report
    errors = enforce(details.findings, strict=True)
    text = as_plain_text("\n\n".join(map(str, errors)))
    report.outcome = "failed"
    report.longrepr = internals.failure_text(text, *internals.item_place(item), errors[0].headline)
    set_details(report, replace(details, findings=tuple(errors), message=errors[0].headline))
    return report
