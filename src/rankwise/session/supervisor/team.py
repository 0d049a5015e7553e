"""All the ranks of a job, on whichever machines, with their store."""

import socket
import time
import uuid
from collections.abc import Sequence

from rankwise._torch.comm.stores import host_store
from rankwise.launch.crew import Exited, Printed
from rankwise.launch.network import LOOPBACK, listen
from rankwise.launch.output import Transcript
from rankwise.launch.process.stacks import Stack
from rankwise.session.job import Job, Placement
from rankwise.session.messages import Order
from rankwise.session.supervisor.site import Site, SiteNews
from rankwise.support.errors import UsageError

_EXIT_SECONDS = 10


class Team:
    """Takes one job, or one after another for as long as each result says that the ranks are reusable."""

    def __init__(
        self,
        sites: Sequence[Site],
        address: str = LOOPBACK,
        *,
        port: int = 0,
        run_id: str | None = None,
        attempt: int = 0,
    ) -> None:
        """The store has a free port, and each job a new run id, unless one is given."""
        self._wanted_port = port
        self._run_id = run_id
        self._attempt = attempt
        self._sites = sites
        self._address = address
        self._shares = [range(site.running[0], site.running[-1] + 1) for site in sites]
        self._site_of = {rank: site for site in sites for rank in site.running}
        self._store: object = None
        self._port = 0
        self._exit_statuses: dict[int, int] = {}
        self._said_when_idle = Transcript()

    def assign(self, job: Job) -> None:
        if not self._port or not job.init:
            self._store = store = host_store(self._listen())
            self._port = store.port
        run_id = self._run_id or str(uuid.uuid4())
        for machine, (site, share) in enumerate(zip(self._sites, self._shares, strict=True)):
            where = Placement(
                share.start,
                len(share),
                machine,
                len(self._sites),
                self._address,
                self._port,
                run_id,
                self._attempt,
            )
            site.assign(job, where)

    @property
    def running(self) -> list[int]:
        return [rank for site in self._sites for rank in site.running]

    def tell(self, rank: int, order: Order) -> None:
        self._site_of[rank].tell(rank, order)

    def signal(self, rank: int, number: int) -> None:
        self._site_of[rank].signal(rank, number)

    def signal_all(self, number: int) -> None:
        for rank in self.running:
            self.signal(rank, number)

    def poll(self, timeout: float) -> list[SiteNews]:
        sites = [site for site in self._sites if site.running]
        return [news for site in sites for news in site.poll(timeout / len(sites))]

    def stacks(self, ranks: Sequence[int]) -> dict[int, Stack]:
        stacks: dict[int, Stack] = {}
        for site in self._sites:
            if asked := [rank for rank in ranks if rank in site.running]:
                stacks |= site.stacks(asked)
        return stacks

    def are_all_alive(self) -> bool:
        self._note_exits(0)
        return len(self.running) == len(self._site_of)

    def dismiss(self) -> list[str]:
        """Let idle ranks exit, and describe those that have not done so cleanly."""
        for rank in self.running:
            self.tell(rank, Order.EXIT)
        deadline = time.monotonic() + _EXIT_SECONDS
        while self.running and time.monotonic() < deadline:
            self._note_exits(0.05)
        faults = {rank: f"exited with status {code}" for rank, code in self._exit_statuses.items() if code}
        faults |= dict.fromkeys(self.running, f"did not exit within {_EXIT_SECONDS} s")
        said = self._said_when_idle.text("stderr")
        return [f"rank {rank} {fault}\n{said}".strip() for rank, fault in faults.items()]

    def close(self) -> None:
        for site in self._sites:
            site.close()
        self._store = None

    def _listen(self) -> socket.socket:
        try:
            return listen(self._address, self._wanted_port)
        except OSError as error:
            where = f"{self._address}:{self._wanted_port}"
            raise UsageError(f"the ranks' store cannot listen at {where}: {error.strerror}") from error

    def _note_exits(self, timeout: float) -> None:
        for news in self.poll(timeout):
            if isinstance(news, Exited):
                self._exit_statuses[news.rank] = news.status
            elif isinstance(news, Printed):
                self._said_when_idle.add(news.rank, news.stream, news.data)
