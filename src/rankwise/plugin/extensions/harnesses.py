"""When a device is named, tests on torch's and DeepSpeed's harnesses run on our ranks."""

import contextlib

import pytest

from rankwise.plugin.options import read_options
from rankwise.session.device_choice import AUTO
from rankwise.support.errors import UsageError

_NAME = "rankwise-harnesses"


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """This early, because a conftest may import the harness."""
    _register(early_config)


def pytest_configure(config: pytest.Config) -> None:
    _register(config)


def _register(config: pytest.Config) -> None:
    with contextlib.suppress(UsageError):  # The main plugin reports it.
        options = read_options(config)
        is_named = options.devices_are_from_option or options.devices != (AUTO,)
        if is_named and not config.pluginmanager.hasplugin(_NAME):
            from rankwise.plugin.harnesses.hooks import Harnesses

            config.pluginmanager.register(Harnesses(config, options), _NAME)
