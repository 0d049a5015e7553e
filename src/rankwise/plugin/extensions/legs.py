"""When `virtual-xpu` or a further vendor is one of several devices, each gets a pytest process of its own."""

import contextlib
from collections.abc import Generator
from pathlib import Path

import pytest

from rankwise.instruments.evidence import NOTHING_CHECKED
from rankwise.plugin.options import read_options
from rankwise.plugin.state import IN_RANK
from rankwise.support.errors import UsageError
from rankwise.virtual.availability import is_installed

_LEFT_TO_LEGS: dict[str, object] = {"numprocesses": 0, "dist": "no", "distload": False, "tx": []}
_LEFT_TO_THE_STARTER = ("htmlpath", "report_log")


# Before xdist and other plugins read their options.
@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, object, object]:
    changes: dict[str, object] = {}
    with contextlib.suppress(UsageError):  # The main plugin reports it.
        if read_options(config).starts_legs:
            changes = _LEFT_TO_LEGS
    if config.getoption("rankwise_leg"):
        changes = dict.fromkeys(_LEFT_TO_THE_STARTER)
    for name in changes.keys() & vars(config.option).keys():
        setattr(config.option, name, changes[name])
    return (yield)


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    options = read_options(config)
    if not options.has_legs or IN_RANK in config.stash or config.getoption("collectonly"):
        return
    from rankwise.plugin.legs.idle import IdleTests
    from rankwise.plugin.legs.leg import Selector, Sender
    from rankwise.plugin.legs.starter import Starter

    if options.starts_legs:
        try:
            config.pluginmanager.register(Starter(config, options), "rankwise-leg-starter")
        except UsageError as error:
            raise pytest.UsageError(f"rankwise: {error}") from None
        return
    config.pluginmanager.register(Selector(options), "rankwise-leg-selector")
    if is_installed() and NOTHING_CHECKED not in options.ignore:
        folder = Path(config.getoption("rankwise_leg_messages")).parent
        config.pluginmanager.register(IdleTests(options.devices[0], folder), "rankwise-leg-idle-tests")
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Sender(config), "rankwise-leg-sender")
