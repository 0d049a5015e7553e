"""The templates and the warm ranks that a series of jobs shares."""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Set
from pathlib import Path
from typing import NamedTuple

from rankwise.devices.accelerator import Accelerator
from rankwise.devices.device import Device
from rankwise.launch.crew import Terminal
from rankwise.launch.leases import Lease
from rankwise.launch.network import LOOPBACK
from rankwise.launch.output import Echo
from rankwise.session.drivers.templates import Templates
from rankwise.session.job import Job
from rankwise.session.machines.cluster import Cluster
from rankwise.session.supervisor.loop import run_job
from rankwise.session.supervisor.result import Result
from rankwise.session.supervisor.site import LocalSite
from rankwise.session.supervisor.team import Team

_MAX_IDLE_CREWS = 4


class _Held(NamedTuple):
    team: Team
    lease: Lease | None


class Pool:
    def __init__(
        self,
        terminal: Terminal,
        lease_folder: Path | None,
        *,
        jobs: int,
        preload: Callable[[], object] = bool,
    ) -> None:
        """With a `lease_folder`, real devices are shared with the other processes that use that folder.

        `preload` is called in a template that is a new interpreter.
        """
        self._templates = Templates(expected_jobs=jobs, preload=preload)
        self.cluster: Cluster | None = None
        self.unclean_exits: list[str] = []
        self._terminal = terminal
        self._lease_folder = lease_folder
        self._idle: dict[Hashable, _Held] = {}

    @property
    def why_not_forked(self) -> str:
        return self._templates.why_not_forked

    def fork_templates(
        self, devices: Iterable[Device], harmless_threads: Set[int], in_copy: Callable[[], object] = bool
    ) -> None:
        """Copy this process now. Without such a copy, or where it is unsafe, a new interpreter is used."""
        self._templates.fork(devices, harmless_threads, in_copy=in_copy)

    def run(self, job: Job, echo: Echo | None, *, keep_devices: bool = False, here: bool = False) -> Result:
        """`here` keeps the job off the cluster's other machines.

        `keep_devices`: the next job is for the same ranks, so they may hold leased devices until then.
        """
        if job.dry is not None:
            from rankwise.session.supervisor.relay import run_dry  # Slow to import, and seldom needed.

            return run_dry(job, job.dry, self._templates.for_job(job.device), self._terminal, echo)
        if job.crew_key in self._idle and not self._idle[job.crew_key].team.are_all_alive():
            self._dismiss(job.crew_key)
        held = self._idle.pop(job.crew_key, None) if job.reuse else None
        held = held or self._start(job, None if here else self.cluster)
        with contextlib.ExitStack() as clean_up:
            clean_up.callback(_close, held)
            result = run_job(held.team, job, echo)
            if result.reusable:
                clean_up.pop_all()
                self._idle[job.crew_key] = held
        if result.reusable and held.lease is not None and not keep_devices:
            self._dismiss(job.crew_key)
        while len(self._idle) > _MAX_IDLE_CREWS:
            self._dismiss(next(iter(self._idle)))
        return result

    def open_site(self, device: Device, ranks: range, address: str = LOOPBACK) -> LocalSite:
        return LocalSite(self._templates.for_job(device), ranks, self._terminal, address=address)

    def dismiss_idle_ranks(self) -> None:
        for key in list(self._idle):
            self._dismiss(key)

    def close(self) -> None:
        while self._idle:
            _close(self._idle.popitem()[1])
        self._templates.close()

    def _dismiss(self, key: Hashable) -> None:
        held = self._idle.pop(key)
        self.unclean_exits += held.team.dismiss()
        _close(held)

    def _start(self, job: Job, cluster: Cluster | None) -> _Held:
        if cluster is not None:
            own = self.open_site(job.device, cluster.shares(job.size)[0], cluster.address)
            return _Held(Team([own, *cluster.remote_sites(job.size)], cluster.address), None)
        if self._lease_folder is None or not job.device.is_real:
            return _Held(Team([self.open_site(job.device, range(job.size))]), None)
        templates = self._templates.for_job(job.device)
        self.dismiss_idle_ranks()  # Waiting for devices while holding some could deadlock.
        accelerator = Accelerator(job.device.kind, job.device.count)
        wanted = min(job.size, accelerator.devices) if accelerator.can_be_divided else accelerator.devices
        lease = Lease(self._lease_folder, wanted, accelerator.devices)
        try:
            environment = accelerator.environment_for(lease.indices)
            return _Held(Team([LocalSite(templates, range(job.size), self._terminal, environment)]), lease)
        except BaseException:
            lease.release()
            raise


def _close(held: _Held) -> None:
    held.team.close()
    if held.lease is not None:
        held.lease.release()
