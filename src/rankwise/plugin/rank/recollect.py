"""Starts pytest inside a rank that could not inherit it from the parent."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from rankwise.plugin import internals
from rankwise.plugin.state import IN_RANK

if TYPE_CHECKING:
    from rankwise.session.rank.lifecycle import Rank

# A rank has imported some plugins before pytest starts, which `-W error` would make fatal.
_ALLOW_IMPORTED_PLUGINS = "-Wignore:Module already imported:pytest.PytestAssertRewriteWarning"

# The parent has done the selecting, and does the distributing and the reporting.
_OVERRIDES: dict[str, object] = {
    "keyword": "",
    "markexpr": "",
    "deselect": None,
    "lf": False,
    "failedfirst": False,
    "stepwise": False,
    "stepwise_skip": False,
    "stepwise_reset": False,
    "cacheclear": False,
    "pyargs": False,
    "dist": "no",
    "xmlpath": None,
    "htmlpath": None,
    "report_log": None,
    "log_file": os.devnull,
    "debug": None,
    "rankwise_json": None,
    "rankwise_record": None,
    "rankwise_html": None,
}


@dataclass(frozen=True)
class Invocation:
    arguments: tuple[str, ...]
    plugins: tuple[str, ...]
    directory: Path
    worker: dict[str, Any] | None

    @classmethod
    def of(cls, config: pytest.Config) -> "Invocation":
        given = config.invocation_params
        extra = ["--no-cov"] if config.pluginmanager.hasplugin("_cov") else []
        worker = getattr(config, "workerinput", None)
        return cls(
            (*extra, *given.args),
            tuple(plugin for plugin in given.plugins or () if isinstance(plugin, str)),
            given.dir,
            worker and {key: worker[key] for key in ("workerid", "workercount", "testrunuid")},
        )

    def start_session(self, rank: "Rank") -> pytest.Session:
        os.chdir(self.directory)
        arguments = list(self.arguments)
        arguments.insert([*arguments, "--"].index("--"), _ALLOW_IMPORTED_PLUGINS)
        config = internals.parse_config(arguments, list(self.plugins))
        internals.stop_capturing(config)
        config.stash[IN_RANK] = rank
        for name, value in _OVERRIDES.items():
            setattr(config.option, name, value)
        if self.worker:
            config.workerinput = self.worker  # type: ignore[attr-defined]
        if config.pluginmanager.hasplugin("faulthandler"):
            config.pluginmanager.unregister(name="faulthandler")  # It would take the rank's stack dumps.
        return internals.start_session(config)
