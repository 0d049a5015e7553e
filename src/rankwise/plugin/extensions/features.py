"""CUDA's features that switch off, and hard-coded devices, in the code that pytest's own process runs."""

import contextlib
import re

import pytest

from rankwise.devices.profile import is_porting_target
from rankwise.plugin.options import read_options
from rankwise.plugin.state import IN_RANK
from rankwise.support.errors import UsageError
from rankwise.support.importing import when_imported

_MARKER = re.compile(rb"\bmark\.ranks\b")
_IS_WATCHING = pytest.StashKey[bool]()


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    with contextlib.suppress(UsageError):  # The main plugin reports it.
        options = read_options(early_config)
        if options.names_a_device and options.devices != ("cpu",):
            _watch_imports(early_config)


def pytest_collectstart(collector: pytest.Collector) -> None:
    """With no device named, a file shows only by its text that ranks will inherit what it makes on import."""
    if isinstance(collector, pytest.Module) and _IS_WATCHING not in collector.config.stash:
        with contextlib.suppress(OSError):
            if _MARKER.search(collector.path.read_bytes()):
                _watch_imports(collector.config)


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    options = read_options(config)
    if IN_RANK not in config.stash and len(options.devices) == 1 and is_porting_target(options.devices[0]):
        from rankwise.plugin.plain_tests.checks import PlainChecks

        try:
            config.pluginmanager.register(PlainChecks(options), "rankwise-plain-checks")
        except UsageError as error:  # Plain tests would pass on the CPU, under the device's name.
            raise pytest.UsageError(f"rankwise: {error}") from None


def _watch_imports(config: pytest.Config) -> None:
    config.stash[_IS_WATCHING] = True
    config.add_cleanup(when_imported("torch", _install_hooks).stop)


def _install_hooks(_torch: object) -> None:
    from rankwise._torch.device import feature_hooks
    from rankwise._torch.patching import TorchChangedError

    with contextlib.suppress(TorchChangedError):  # Each test's instrument tries again, and reports it.
        feature_hooks.install()
