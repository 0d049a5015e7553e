"""The pytest plugin. Loading it imports no torch, so a suite without `ranks` tests pays nothing."""

import contextlib
import sys
from collections.abc import Iterator
from types import ModuleType

import pytest

from rankwise.devices.profile import is_porting_target
from rankwise.launch.forking import python_threads
from rankwise.plugin import extensions, options
from rankwise.plugin.marker import DESCRIPTION
from rankwise.plugin.parent import same_as
from rankwise.plugin.parent.closing_line import ClosingLine
from rankwise.plugin.parent.recorder import RunRecorder
from rankwise.plugin.parent.runner import RankRunner
from rankwise.plugin.state import IN_RANK, THREADS_AT_START, is_reporter, uncaptured
from rankwise.plugin.variants import Expander
from rankwise.records.ignoring import under_settings
from rankwise.session.device_choice import AUTO, find, install_for_collection
from rankwise.session.world import World
from rankwise.support.errors import UsageError

pytest_plugins = extensions.module_names()

_IMPORTED_ONLY_ONCE = ("rankwise", "torch", "numpy")
_from_earlier_sessions: dict[str, ModuleType] = {}
"""pytester forgets what an in-process run imported, but these packages cannot be imported a second time."""


@contextlib.contextmanager
def _as_pytest_usage_error() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise pytest.UsageError(f"rankwise: {error}") from None


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add_options(parser)


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A virtual device that is the only one named is there for the user's imports and skip marks too."""
    for name, module in _from_earlier_sessions.items():
        sys.modules.setdefault(name, module)
    early_config.stash[THREADS_AT_START] = python_threads()
    with _as_pytest_usage_error():
        chosen = options.read_options(early_config)
    are_virtual = all(name.startswith("virtual") for name in chosen.devices)
    if are_virtual and (len(chosen.devices) == 1 or chosen.starts_legs):
        # If it cannot be had, that is an error for the tests that need it, and is reported there.
        with uncaptured(early_config), contextlib.suppress(UsageError):
            for name in chosen.devices[1:]:
                find(name, chosen.settings)  # While it still can be: a process has room for only one.
            # A test that passed on the real device would say nothing about a porting target.
            hides_real = any(map(is_porting_target, chosen.all_devices))
            install_for_collection(chosen.devices[0], chosen.settings, hides_real=hides_real)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", DESCRIPTION)
    config.addinivalue_line("markers", same_as.DESCRIPTION)
    config.stash.setdefault(THREADS_AT_START, python_threads())
    with _as_pytest_usage_error():
        chosen = options.read_options(config)
        config.pluginmanager.register(Expander(chosen), "rankwise-expander")
        if IN_RANK in config.stash:
            return
        in_force = contextlib.ExitStack()
        in_force.enter_context(under_settings(chosen.settings.packages, chosen.ignore))
        config.add_cleanup(in_force.close)
        for name in chosen.devices if chosen.devices_are_from_option else ():
            if name != AUTO:
                find(name, chosen.settings)
        config.pluginmanager.register(RankRunner(config, chosen), "rankwise-runner")
        if is_reporter(config) and not (chosen.torchrun and chosen.torchrun.machine):
            config.pluginmanager.register(RunRecorder(config), "rankwise-recorder")
            config.pluginmanager.register(ClosingLine(config), "rankwise-closing-line")


def pytest_unconfigure() -> None:
    for name, module in sys.modules.copy().items():
        if name.partition(".")[0] in _IMPORTED_ONLY_ONCE:
            _from_earlier_sessions[name] = module


@pytest.fixture(scope="session")
def world(request: pytest.FixtureRequest) -> World:
    """This rank's `rank`, `size`, `device`, `backend`, `mesh(...)` and shared `tmp_path`."""
    if IN_RANK not in request.config.stash:
        pytest.fail("the world fixture needs a test that is marked @pytest.mark.ranks(n)", pytrace=False)
    return request.config.stash[IN_RANK].world
