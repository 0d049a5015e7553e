"""A site is the part of a job's ranks that runs on one machine."""

import pickle
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from rankwise.launch.crew import Crew, News, Terminal
from rankwise.launch.network import LOOPBACK, interface_of
from rankwise.launch.process.stacks import Stack
from rankwise.launch.template import Template
from rankwise.session.environment import rank_environment
from rankwise.session.job import Assignment, Job, Placement
from rankwise.session.messages import Order
from rankwise.session.rank.lifecycle import serve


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
        super().__init__(templates, ranks, serve, terminal)

    def assign(self, job: Job, placement: Placement) -> None:
        self._remove_folder()
        self._folder = folder = Path(tempfile.mkdtemp(dir=self._scratch))
        for local_rank, rank in enumerate(placement.ranks):
            environment = {
                **self._environment,
                **rank_environment(rank, job.size, placement, self._interface),
            }
            self.send(rank, pickle.dumps(Assignment(job, rank, local_rank, folder, environment)))

    def tell(self, rank: int, order: Order) -> None:
        self.send(rank, pickle.dumps(order))

    def close(self) -> None:
        super().close()
        self._remove_folder()

    def _remove_folder(self) -> None:
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)
