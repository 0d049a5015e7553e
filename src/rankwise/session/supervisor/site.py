"""A site is the part of a job's ranks that runs on one machine."""

import dataclasses
import pickle
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from rankwise.launch.crew import Crew, News, Sent, Terminal
from rankwise.launch.network import LOOPBACK, interface_of
from rankwise.launch.process.stacks import Stack
from rankwise.launch.template import Template
from rankwise.records.record_file import encode
from rankwise.session.environment import rank_environment
from rankwise.session.job import Assignment, Job, Placement
from rankwise.session.messages import OfChildren, Order
from rankwise.session.rank.lifecycle import serve
from rankwise.session.supervisor.overseer.live import Overseer
from rankwise.session.terms import Terms


class Lost(NamedTuple):
    """The rank's machine can no longer be reached."""

    rank: int
    reason: str


SiteNews = News | Lost


class Site(Protocol):
    @property
    def running(self) -> list[int]: ...

    def assign(self, job: Job, placement: Placement) -> None: ...

    def tell(self, rank: int, order: Order) -> None: ...

    def signal(self, rank: int, number: int) -> None: ...

    def poll(self, timeout: float) -> Sequence[SiteNews]: ...

    def stacks(self, ranks: Sequence[int]) -> dict[int, Stack]: ...

    def close(self) -> None:
        """Kill whatever still runs."""


class LocalSite(Crew):
    def __init__(
        self,
        templates: Sequence[Template],
        ranks: range,
        terminal: Terminal,
        environment: Mapping[str, str] | None = None,
        address: str = LOOPBACK,
    ) -> None:
        self._scratch = templates[0].scratch
        self._folder: Path | None = None
        self._environment = environment or {}
        self._interface = interface_of(address)
        self._first_rank = ranks[0]
        self._overseer_folder = Path(tempfile.mkdtemp(dir=self._scratch))
        self._overseer = Overseer(self._overseer_folder)
        super().__init__(templates, ranks, serve, terminal)

    def assign(self, job: Job, placement: Placement) -> None:
        self._remove_folder()
        self._folder = folder = Path(tempfile.mkdtemp(dir=self._scratch))
        scope = dataclasses.replace(job.scope, size=placement.local_size, must_see_leaks=False)
        self._overseer.begin(Terms(scope, placement.run_id, placement.port))
        for local_rank, rank in enumerate(placement.ranks):
            environment = {
                **self._environment,
                **self._overseer.environment,
                **rank_environment(rank, job.size, placement, self._interface),
            }
            self.send(rank, pickle.dumps(Assignment(job, rank, local_rank, folder, environment)))

    def tell(self, rank: int, order: Order) -> None:
        self.send(rank, pickle.dumps(order))

    def poll(self, timeout: float) -> list[News]:
        """The children are heard after the ranks and told before them, so no rank's end overtakes them."""
        news = super().poll(timeout)
        tidings = self._overseer.poll(self.pids, is_last=not self.running)
        if tidings.findings or tidings.casualties:
            news.insert(0, Sent(self._first_rank, encode(OfChildren(tidings.findings, tidings.casualties))))
        return news

    def close(self) -> None:
        super().close()
        self._overseer.close()
        shutil.rmtree(self._overseer_folder, ignore_errors=True)
        self._remove_folder()

    def _remove_folder(self) -> None:
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)
