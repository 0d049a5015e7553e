"""The life of a run's output files: removed before anything can fail, and closed with the final status."""

import contextlib
from collections.abc import Generator
from typing import Any

import pytest
from msgspec.structs import replace

from rankwise.plugin.details import Details, get_details, set_details
from rankwise.plugin.parent.junit import junit_path
from rankwise.plugin.state import IN_RANK, wants_outcomes
from rankwise.records.record_file import is_being_written
from rankwise.report.json_output import STANDARD_OUTPUT
from rankwise.session.machines.rendezvous import UnderTorchrun
from rankwise.support.errors import UsageError

_ONLY_PRINTING = ("help", "version", "markers", "showfixtures", "show_fixtures_per_test", "cacheshow")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """If pytest stops before its first test, an earlier run's files must not pass for this one's."""
    given = vars(early_config.known_args_namespace)
    if any(given.get(name) for name in _ONLY_PRINTING):
        return
    paths = [junit_path(early_config, given.get("xmlpath"))]
    for name in ("rankwise_record", "rankwise_json", "rankwise_html"):
        if given.get(name) not in (None, STANDARD_OUTPUT):
            paths.append(early_config.invocation_params.dir / given[name])
    for path in paths:
        # Ranks and xdist's workers get the same options. A file that cannot be written is reported later.
        with contextlib.suppress(OSError, UsageError):
            if path and path.is_file() and _is_first_machine() and not is_being_written(path):
                path.resolve().unlink()


# Where the test ran, since xdist's controller does not see its accelerator.
@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    is_telling = report.when == "call" or not report.passed
    if is_telling and wants_outcomes(item.config) and IN_RANK not in item.config.stash:
        from rankwise.plugin.plain_tests.devices import device_of

        if not item.get_closest_marker("ranks"):
            details = get_details(report) or Details()
            set_details(report, replace(details, device=device_of(report, item.config)))
    return report


# Hooks and clean-up can still change the status after the session has finished.
@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, Any, Any]:
    try:
        status = yield
    except BaseException as error:
        is_usage = isinstance(error, pytest.UsageError)
        with contextlib.suppress(pytest.UsageError):
            _close(config, pytest.ExitCode.USAGE_ERROR if is_usage else pytest.ExitCode.INTERNAL_ERROR)
        raise
    _close(config, status)
    return status


def _is_first_machine() -> bool:
    torchrun = UnderTorchrun.from_environment()
    return torchrun is None or not torchrun.machine


def _close(config: pytest.Config, status: int) -> None:
    recorder = config.pluginmanager.get_plugin("rankwise-recorder")
    if recorder is None:
        return
    try:
        recorder.close(int(status))
    except UsageError as error:
        raise pytest.UsageError(f"rankwise: {error}") from None
