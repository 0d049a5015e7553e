"""What the parts of the plugin share."""

import contextlib
from typing import TYPE_CHECKING

import pytest

from rankwise.config.settings import Project, load_project
from rankwise.plugin.internals import threads_of_plugins
from rankwise.records.checked import Checked
from rankwise.records.run import Run

if TYPE_CHECKING:
    from rankwise.session.rank.lifecycle import Rank

IN_RANK: "pytest.StashKey[Rank]" = pytest.StashKey()
"""On the config, only inside a rank."""

RUN = pytest.StashKey[Run]()
"""On the config of the reporting process, if there are outputs or several devices. Whole at the end."""

CHECKED = pytest.StashKey[Checked]()
"""On the config of the reporting process, once a test has asked for ranks."""

COLLECTED_IN_LEGS = pytest.StashKey[list[str]]()
"""On the config of a process that has started legs: the tests that they have collected so far."""

MAY_BE_EXCUSED = pytest.StashKey[bool]()
"""On a test that a known failure names."""

THREADS_AT_START = pytest.StashKey[frozenset[int]]()

_PROJECT = pytest.StashKey[Project]()
_OUTPUT_OPTIONS = ("rankwise_json", "rankwise_record", "rankwise_html")


def project(config: pytest.Config) -> Project:
    if _PROJECT not in config.stash:
        config.stash[_PROJECT] = load_project(config.rootpath)
    return config.stash[_PROJECT]


def harmless_threads(config: pytest.Config) -> frozenset[int]:
    """Those that a fork may lose."""
    return config.stash[THREADS_AT_START] | threads_of_plugins(config)


def is_reporter(config: pytest.Config) -> bool:
    """Not so in a rank, a leg or a worker of xdist, whose reports go to another process."""
    is_helper = IN_RANK in config.stash or hasattr(config, "workerinput")
    return not is_helper and not config.getoption("rankwise_leg")


def wants_outcomes(config: pytest.Config) -> bool:
    return any(config.getoption(name, None) for name in _OUTPUT_OPTIONS)


def uncaptured(config: pytest.Config) -> contextlib.AbstractContextManager[None]:
    capture = config.pluginmanager.getplugin("capturemanager")
    return capture.global_and_fixture_disabled() if capture else contextlib.nullcontext()
