"""The device of a test that does not run on ranks."""

import sys

import pytest

from rankwise.devices.profile import is_porting_target
from rankwise.plugin.details import get_details
from rankwise.plugin.options import read_options
from rankwise.session.device_choice import AUTO
from rankwise.triage.labels import device_of_test

_NAMED = pytest.StashKey[tuple[str, ...]]()


def device_of(report: pytest.TestReport, config: pytest.Config) -> str:
    """That of its ranks, or in its name, or named for the run, or else the accelerator that it could use."""
    details = get_details(report)
    if details is not None and details.device:
        return details.device
    named = _named_device(config)
    if is_porting_target(named) or config.getoption("rankwise_leg"):
        return named  # The process has no other, whatever the test is called.
    return device_of_test(report.nodeid) or named or _accelerator()


def _named_device(config: pytest.Config) -> str:
    if _NAMED not in config.stash:
        config.stash[_NAMED] = read_options(config).devices
    named = config.stash[_NAMED]
    return named[0] if len(named) == 1 and named[0] != AUTO else ""


def _accelerator() -> str:
    if "torch" not in sys.modules:
        return "cpu"
    from rankwise.devices.accelerator import count_devices, registered_kind

    kind = registered_kind()
    return kind if kind and count_devices(kind) else "cpu"
