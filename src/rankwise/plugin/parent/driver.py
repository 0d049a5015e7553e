"""Drives ranks from pytest's process, for `ranks` tests and for other harnesses' tests alike."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING

import pytest

from rankwise.devices.device import Device
from rankwise.instruments.scope import Scope
from rankwise.launch.crew import Stream, Terminal
from rankwise.launch.template import TemplateError
from rankwise.plugin import internals
from rankwise.plugin.coverage_data import CoverageCollector
from rankwise.plugin.options import Options
from rankwise.plugin.state import MAY_BE_EXCUSED, harmless_threads
from rankwise.session.device_choice import Choice
from rankwise.session.drivers import canary
from rankwise.session.job import Job
from rankwise.session.supervisor.result import Result

if TYPE_CHECKING:
    from rankwise.session.drivers.pool import Pool


class RanksCannotStart(Exception):
    """No rank has run any of the test."""


class Driver:
    """Its life has four steps, all within `serving`.

    `open` makes the pool, before the first test. `get_ready` then copies this process, while it holds
    the imported tests and nothing that a test has left. `run` serves each job. When `serving` ends, idle
    ranks are dismissed and their coverage is handed to pytest-cov.

    Each kind of test has a driver of its own, because a rank that is kept can serve only its own kind.
    """

    def __init__(self, config: pytest.Config, options: Options) -> None:
        self.coverage = CoverageCollector()
        self._config = config
        self._options = options
        self._pool: Pool | None = None

    @property
    def is_open(self) -> bool:
        return self._pool is not None

    @property
    def pool(self) -> "Pool":
        assert self._pool is not None
        return self._pool

    @contextlib.contextmanager
    def serving(self, session: pytest.Session) -> Iterator[None]:
        """For the test loop's innermost wrapper, so that it ends before pytest-cov takes stock."""
        try:
            yield
            if self.is_open:
                self._dismiss_idle_ranks(session)
        finally:
            if self.is_open:
                self.pool.close()
            self.coverage.hand_over()

    def open(self, jobs: int, preload: Callable[[], object] = bool) -> None:
        from rankwise.session.drivers.pool import Pool

        config = self._config
        with internals.real_standard_streams(config):
            terminal = Terminal(_duplicate(0), _duplicate(1))
        config.add_cleanup(lambda: os.close(terminal.input))
        config.add_cleanup(lambda: os.close(terminal.output))
        lease_folder = None
        if hasattr(config, "workerinput"):
            lease_folder = internals.base_temp(config).parent
        self._pool = Pool(terminal, lease_folder, jobs=jobs, preload=preload)

    def get_ready(self, devices: Collection[Device], in_copy: Callable[[], object] = bool) -> None:
        """`in_copy` is called in each copy of this process."""
        if self._options.settings.warm_start:
            self.pool.fork_templates(devices, harmless_threads(self._config), in_copy)
        # Now, before any test has changed the environment that the canary's ranks would get.
        for device in devices:
            canary.prove(Scope(device, 1, self._options.ignore))

    def run(self, job: Job, item: pytest.Item | None, *, shows_output: bool, keep_devices: bool) -> Result:
        if item is not None and MAY_BE_EXCUSED in item.stash:
            job = dataclasses.replace(job, hears_every_rank=True)
        try:
            result = self.pool.run(job, _echo if shows_output else None, keep_devices=keep_devices)
        except (TemplateError, OSError) as error:
            raise RanksCannotStart(f"the ranks could not be started: {error}") from error
        self.coverage.add(result)
        return result

    def notes(self, choice: Choice) -> list[str]:
        """Lines for the end of the run."""
        notes = []
        if choice.reason:
            notes.append(f"using {choice}")
        if why := self.pool.why_not_forked:
            notes.append(f"each rank imports the tests itself, which is slower: on import, {why}")
        return notes

    def _dismiss_idle_ranks(self, session: pytest.Session) -> None:
        self.pool.dismiss_idle_ranks()
        if self.pool.unclean_exits:
            session.testsfailed += 1
            session.shouldfail = f"reused {self.pool.unclean_exits[0]}"
            raise session.Failed(session.shouldfail)


def _echo(stream: Stream, text: str) -> None:
    print(text, end="", file=getattr(sys, stream), flush=True)


def _duplicate(descriptor: int) -> int:
    try:
        return os.dup(descriptor)
    except OSError:
        return os.open(os.devnull, os.O_RDWR)
