"""The `--rankwise-*` options, laid over `[tool.rankwise]`."""

from typing import NamedTuple

import pytest

from rankwise.config.settings import Settings
from rankwise.plugin.state import project
from rankwise.records.ignoring import ignore_rules
from rankwise.session.device_choice import AUTO, device_names
from rankwise.session.job import check_world_size
from rankwise.session.machines.rendezvous import UnderTorchrun


class Options(NamedTuple):
    settings: Settings
    devices: tuple[str, ...]
    devices_are_from_option: bool
    ranks: int | None
    ignore: frozenset[str]
    strict: bool
    torchrun: UnderTorchrun | None

    @property
    def names_a_device(self) -> bool:
        return self.devices_are_from_option or self.devices != (AUTO,)


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("rankwise", "distributed PyTorch tests")
    group.addoption(
        "--rankwise-device",
        metavar="NAMES",
        help="Run ranks tests once on each of these devices: cpu, virtual, cuda... Default: auto.",
    )
    group.addoption(
        "--rankwise-ranks", metavar="N", type=int, help="Use this world size for every ranks test."
    )
    group.addoption("--rankwise-strict", action="store_true", help="Fail a test on Rankwise's warnings too.")
    group.addoption(
        "--rankwise-json", metavar="FILE", help="Write the findings as JSON; - is standard output."
    )
    group.addoption("--rankwise-record", metavar="FILE", help="Write the run record, for triage and reports.")


def read_options(config: pytest.Config) -> Options:
    settings = project(config).settings
    is_parsed = getattr(config.option, "file_or_dir", None) is not None  # Until then it has only defaults.
    given = config.option if is_parsed else config.known_args_namespace
    named = given.rankwise_device if given.rankwise_device is not None else settings.device
    return Options(
        settings=settings,
        devices=device_names(AUTO if named is None else named),
        devices_are_from_option=given.rankwise_device is not None,
        ranks=None if given.rankwise_ranks is None else check_world_size(given.rankwise_ranks),
        ignore=ignore_rules(settings.ignore),
        strict=given.rankwise_strict or settings.strict,
        torchrun=UnderTorchrun.from_environment(),
    )
