"""A pool of ranks within a pytest session."""

import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

import pytest

from rankwise.launch.crew import Stream, Terminal
from rankwise.plugin import internals
from rankwise.session.device_choice import Choice

if TYPE_CHECKING:
    from rankwise.session.drivers.pool import Pool


def open_pool(config: pytest.Config, jobs: int, preload: Callable[[], object] = bool) -> "Pool":
    from rankwise.session.drivers.pool import Pool

    with internals.real_standard_streams(config):
        terminal = Terminal(_duplicate(0), _duplicate(1))
    config.add_cleanup(lambda: os.close(terminal.input))
    config.add_cleanup(lambda: os.close(terminal.output))
    lease_folder = internals.base_temp(config).parent if hasattr(config, "workerinput") else None
    return Pool(terminal, lease_folder, jobs=jobs, preload=preload)


def dismiss_idle_ranks(pool: "Pool", session: pytest.Session) -> None:
    pool.dismiss_idle_ranks()
    for reason in pool.unclean_exits[:1]:
        session.testsfailed += 1
        session.shouldfail = f"reused {reason}"
        raise session.Failed(session.shouldfail)


def closing_notes(pool: "Pool", choice: Choice) -> list[str]:
    notes = [f"using {choice}"] if choice.reason else []
    if why := pool.why_not_forked:
        notes.append(f"each rank imports the tests itself, which is slower: on import, {why}")
    return notes


def shows_output_live(config: pytest.Config) -> bool:
    return config.getoption("capture", "no") in ("no", "tee-sys") or config.getoption("setupshow", False)


def echo(stream: Stream, text: str) -> None:
    print(text, end="", file=getattr(sys, stream), flush=True)


def _duplicate(descriptor: int) -> int:
    try:
        return os.dup(descriptor)
    except OSError:
        return os.open(os.devnull, os.O_RDWR)
