"""`known-failures.toml` and the `known_failure` marker. Without either, nothing more is loaded."""

import pytest

from rankwise.plugin.state import IN_RANK, project
from rankwise.support.errors import UsageError

_NAME = "rankwise-known-failures"
_DESCRIPTION = (
    "known_failure(issue, match, *, devices, torch, flaky, expires, reason): "
    "the test is expected to fail with this error, and in no other way."
)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", _DESCRIPTION)
    root, settings = project(config)
    if (root / settings.known_failures).exists():
        _switch_on(config)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session: pytest.Session) -> None:
    manager = session.config.pluginmanager
    if not manager.has_plugin(_NAME) and any(
        item.get_closest_marker("known_failure") for item in session.items
    ):
        _switch_on(session.config)
    if plugin := manager.get_plugin(_NAME):
        plugin.watch(session.items)


def _switch_on(config: pytest.Config) -> None:
    if IN_RANK in config.stash or config.getoption("runxfail", False):
        return
    from rankwise.plugin.parent.excuses import KnownFailures

    try:
        config.pluginmanager.register(KnownFailures(config), _NAME)
    except UsageError as error:
        raise pytest.UsageError(f"rankwise: {error}") from None
