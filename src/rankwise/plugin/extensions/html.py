"""`--rankwise-html FILE`: the run as one offline page."""

from collections.abc import Generator
from pathlib import Path

import pytest
from msgspec.structs import replace

from rankwise.plugin.state import RUN, is_reporter, project
from rankwise.support.errors import UsageError
from rankwise.support.files import reserve, write_atomically


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("rankwise").addoption(
        "--rankwise-html", metavar="FILE", help="Write the run as one offline page."
    )


def pytest_configure(config: pytest.Config) -> None:
    if path := _target(config):
        try:
            reserve(path)
        except UsageError as error:
            raise pytest.UsageError(f"rankwise: {error}") from None


def pytest_terminal_summary(terminalreporter: "pytest.TerminalReporter", config: pytest.Config) -> None:
    if path := _target(config):
        terminalreporter.line(f"rankwise: the report is {path}")


# Outside the wrapper that closes the run.
@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, object, object]:
    status = yield
    try:
        _write_page(config)
    except UsageError as error:
        raise pytest.UsageError(f"rankwise: {error}") from None
    return status


def _write_page(config: pytest.Config) -> None:
    path, run = _target(config), config.stash.get(RUN, None)
    if path is None or run is None or run.exit_status is None:
        return
    from rankwise.report.run_page import render_run
    from rankwise.triage.judging import Context
    from rankwise.triage.ledger.file import read_ledger
    from rankwise.triage.summary import results_of, triage

    root, settings = project(config)
    found = triage([results_of(run, "this run")], Context(ledger=read_ledger(root / settings.known_failures)))
    # The terminal has these, and only for the tests that were not deselected.
    findings = tuple(finding for finding in found.findings if finding.code != "unmatched-known-failure")
    write_atomically(path, render_run(replace(found, findings=findings), run.outcomes, run.environment))


def _target(config: pytest.Config) -> Path | None:
    given = config.getoption("rankwise_html")
    return config.invocation_params.dir / given if given and is_reporter(config) else None
