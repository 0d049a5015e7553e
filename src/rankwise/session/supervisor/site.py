"""A site is the part of a job's ranks that runs on one machine."""

import dataclasses
import pickle
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from rankwise.devices.accelerator import Accelerator
from rankwise.launch.crew import Crew, News, Printed, Sent, Terminal
from rankwise.launch.network import LOOPBACK, interface_of
from rankwise.launch.process.stacks import Stack
from rankwise.launch.template import Template
from rankwise.records.record_file import encode
from rankwise.session.environment import rank_environment
from rankwise.session.job import Assignment, Job, Placement
from rankwise.session.messages import OfChildren, Order
from rankwise.session.rank.lifecycle import serve
from rankwise.session.supervisor.log_files import LogFiles
from rankwise.session.supervisor.overseer.live import Overseer
from rankwise.session.terms import Terms
from rankwise.session.torchrun import TorchrunOptions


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
        options: TorchrunOptions | None = None,
        log_files: LogFiles | None = None,
    ) -> None:
        self._options = options or TorchrunOptions()
        self._log_files = log_files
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
        environments = [self._environment_of(rank, job, placement) for rank in placement.ranks]
        if self._log_files is not None:
            self._log_files.begin(environments)
        frames = {}
        for local_rank, rank in enumerate(placement.ranks):
            index = 0 if self._options.has_virtual_local_rank or job.device.is_shared else local_rank
            frames[rank] = pickle.dumps(Assignment(job, rank, index, folder, environments[local_rank]))
        # All at once, since a rank that wakes may take this process's core.
        for rank, frame in frames.items():
            self.send(rank, frame)

    def tell(self, rank: int, order: Order) -> None:
        self.send(rank, pickle.dumps(order))

    def poll(self, timeout: float) -> list[News]:
        """The children are heard after the ranks and told before them, so no rank's end overtakes them."""
        news = [one for one in super().poll(timeout) if self._is_to_be_told(one)]
        tidings = self._overseer.poll(self.pids, is_last=not self.running)
        if tidings.findings or tidings.casualties or tidings.checked.ranks:
            message = OfChildren(tidings.findings, tidings.casualties, tidings.checked)
            news.insert(0, Sent(self._first_rank, encode(message)))
        return news

    def close(self) -> None:
        super().close()
        self._overseer.close()
        shutil.rmtree(self._overseer_folder, ignore_errors=True)
        self._remove_folder()

    def _environment_of(self, rank: int, job: Job, placement: Placement) -> dict[str, str]:
        environment = {
            **self._environment,
            **self._overseer.environment,
            **rank_environment(rank, job.size, placement, self._interface),
            "ROLE_NAME": self._options.role,
            "TORCHELASTIC_MAX_RESTARTS": str(self._options.max_restarts),
        }
        if self._options.has_virtual_local_rank:
            accelerator = Accelerator(job.device.kind, job.device.count)
            environment.update(accelerator.environment_for([rank - placement.first_rank]), LOCAL_RANK="0")
        if job.device.is_shared:
            environment["LOCAL_RANK"] = "0"
            for name, value in job.device.profile.sharing_variables:
                environment[name] = value.format(rank=rank)
        return environment

    def _is_to_be_told(self, news: News) -> bool:
        if self._log_files is None or not isinstance(news, Printed):
            return True
        return self._log_files.take(news.rank - self._first_rank, news.stream, news.data)

    def _remove_folder(self) -> None:
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)
