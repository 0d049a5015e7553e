"""When a device is named, tests on torch's and DeepSpeed's harnesses run on our ranks."""

import contextlib

import pytest

from rankwise.plugin.options import Options, read_options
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
        if options.names_a_device and not config.pluginmanager.hasplugin(_NAME):
            _switch_on(config, options)


def _switch_on(config: pytest.Config, options: Options) -> None:
    from rankwise.plugin.harnesses.deepspeed import DeepSpeedAdapter
    from rankwise.plugin.harnesses.launcher import Launcher
    from rankwise.plugin.harnesses.torch import TorchAdapter

    launcher = Launcher(config, options)
    launcher.adapters += [TorchAdapter(config, launcher), DeepSpeedAdapter(launcher)]
    for adapter in launcher.adapters:
        config.pluginmanager.register(adapter)
    config.pluginmanager.register(launcher, _NAME)
