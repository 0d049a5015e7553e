"""The `--rankwise-*` options, laid over `[tool.rankwise]`."""

import argparse
from typing import NamedTuple

import pytest

from rankwise.config.settings import Settings
from rankwise.devices.profile import is_porting_target
from rankwise.plugin.state import project
from rankwise.records.ignoring import ignore_rules
from rankwise.session.device_choice import AUTO, device_names
from rankwise.session.job import check_world_size
from rankwise.session.machines.rendezvous import UnderTorchrun


class Options(NamedTuple):
    settings: Settings
    devices: tuple[str, ...]
    """Those of this process, which in a leg is one."""
    all_devices: tuple[str, ...]
    devices_are_from_option: bool
    ranks: int | None
    ignore: frozenset[str]
    strict: bool
    torchrun: UnderTorchrun | None

    @property
    def names_a_device(self) -> bool:
        return self.devices_are_from_option or self.devices != (AUTO,)

    @property
    def has_legs(self) -> bool:
        """Whether each device gets a pytest process of its own. See `plugin/legs/`."""
        return len(self.all_devices) > 1 and any(map(is_porting_target, self.all_devices))

    @property
    def starts_legs(self) -> bool:
        return self.has_legs and len(self.devices) > 1


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("rankwise", "distributed PyTorch tests")
    group.addoption(
        "--rankwise-device",
        metavar="NAMES",
        help="Run tests once on each of these devices: cpu, virtual, virtual-xpu, cuda... Default: auto.",
    )
    group.addoption(
        "--rankwise-ranks", metavar="N", type=int, help="Use this world size for every ranks test."
    )
    group.addoption("--rankwise-strict", action="store_true", help="Fail a test on Rankwise's warnings too.")
    group.addoption(
        "--rankwise-json", metavar="FILE", help="Write the findings as JSON; - is standard output."
    )
    group.addoption("--rankwise-record", metavar="FILE", help="Write the run record, for triage and reports.")
    # Options and not variables, so that xdist's workers get them and a pytest that a test starts does not.
    group.addoption("--rankwise-leg", help=argparse.SUPPRESS)
    group.addoption("--rankwise-leg-messages", help=argparse.SUPPRESS)


def read_options(config: pytest.Config) -> Options:
    settings = project(config).settings
    is_parsed = getattr(config.option, "file_or_dir", None) is not None  # Until then it has only defaults.
    given = config.option if is_parsed else config.known_args_namespace
    named = given.rankwise_device if given.rankwise_device is not None else settings.device
    devices = device_names(AUTO if named is None else named)
    return Options(
        settings=settings,
        devices=(given.rankwise_leg,) if given.rankwise_leg else devices,
        all_devices=devices,
        devices_are_from_option=given.rankwise_device is not None,
        ranks=None if given.rankwise_ranks is None else check_world_size(given.rankwise_ranks),
        ignore=ignore_rules(settings.ignore),
        strict=given.rankwise_strict or settings.strict,
        torchrun=UnderTorchrun.from_environment(),
    )
