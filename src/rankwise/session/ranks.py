"""A set of rank processes with their store, from their start to their end."""

import contextlib
import pickle
import shutil
import tempfile
import time
import uuid
from collections.abc import Mapping
from pathlib import Path

from rankwise._torch.groups import LOOPBACK, host_store
from rankwise.launch.crew import Crew, Exited, Terminal
from rankwise.launch.output import Echo
from rankwise.launch.template import Template
from rankwise.session.environment import rank_environment
from rankwise.session.job import Assignment, Job
from rankwise.session.messages import Order
from rankwise.session.rank import serve
from rankwise.session.result import Result
from rankwise.session.supervisor import Supervisor

_EXIT_SECONDS = 10


class Ranks:
    """Runs one job, or one after another for as long as each result says that the ranks are reusable."""

    def __init__(
        self, template: Template, size: int, terminal: Terminal, environment: Mapping[str, str] | None = None
    ) -> None:
        self._scratch = template.scratch
        self._environment = environment or {}
        self._crew = Crew(template, range(size), serve, terminal)
        self._size = size
        self._store: object = None
        self._port = 0

    def run(self, job: Job, echo: Echo | None = None) -> Result:
        if not self._port or not job.init:
            self._store = store = host_store()
            self._port = store.port
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        try:
            run_id = str(uuid.uuid4())
            for rank in range(job.size):
                environment = {
                    **self._environment,
                    **rank_environment(rank, job.size, LOOPBACK, self._port, run_id),
                }
                self._crew.send(rank, pickle.dumps(Assignment(job, rank, rank, folder, environment)))
            return Supervisor(self._crew, job, echo).run()
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def are_all_alive(self) -> bool:
        self._crew.poll(0)
        return len(self._crew.running) == self._size

    def dismiss(self) -> list[Exited]:
        """Let idle ranks exit, and return those that did not do so cleanly."""
        for rank in self._crew.running:
            self._crew.send(rank, pickle.dumps(Order.EXIT))
        exits = self.wait(_EXIT_SECONDS)
        self.close()
        return [exited for exited in exits if exited.status != 0]

    def signal(self, number: int) -> None:
        for rank in self._crew.running:
            self._crew.signal(rank, number)

    def wait(self, seconds: float) -> list[Exited]:
        deadline = time.monotonic() + seconds
        exits = []
        while self._crew.running and time.monotonic() < deadline:
            exits += [news for news in self._crew.poll(0.05) if isinstance(news, Exited)]
        return exits

    def close(self) -> None:
        self._crew.close()
        self._store = None


def run_once(
    template: Template, job: Job, echo: Echo | None = None, environment: Mapping[str, str] | None = None
) -> Result:
    with contextlib.closing(Ranks(template, job.size, Terminal(), environment)) as ranks:
        return ranks.run(job, echo)
