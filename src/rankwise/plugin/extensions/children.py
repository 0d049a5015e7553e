"""When a device is named, the processes that any test starts get it too, with the checks."""

import contextlib

import pytest

from rankwise.plugin.options import read_options
from rankwise.plugin.state import IN_RANK
from rankwise.session.device_choice import AUTO, choose
from rankwise.support.errors import UsageError


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    options = read_options(config)
    # xdist's workers are the controller's children, and each watches its own.
    is_controller = bool(config.getoption("tx", None)) and not hasattr(config, "workerinput")
    if IN_RANK in config.stash or is_controller or options.starts_legs or not options.names_a_device:
        return
    from rankwise.instruments.scope import Scope, codes_off
    from rankwise.plugin.plain_tests.children import ChildWatch
    from rankwise.support.frames import own_packages

    name = options.devices[0]
    with contextlib.suppress(UsageError):  # The tests that need the device report that.
        device = choose(name, 2 if name == AUTO else 1, options.settings).device
        ignored = codes_off(options.ignore, sanitize=options.settings.sanitize)
        watch = ChildWatch(Scope(device, 1, ignored, packages=own_packages()), strict=options.strict)
        config.add_cleanup(watch.close)
        config.pluginmanager.register(watch, "rankwise-children")
