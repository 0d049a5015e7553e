"""`rankwise run` from the first fork to the outcome, on one machine or on several."""

import contextlib
import dataclasses
import itertools
import uuid

from msgspec.structs import replace

from rankwise.config.settings import Settings
from rankwise.devices.device import Device
from rankwise.launch.crew import Terminal
from rankwise.launch.forking import python_threads
from rankwise.launch.network import LOOPBACK
from rankwise.launch.output import Echo
from rankwise.records.finding import Finding
from rankwise.session.device_choice import choose
from rankwise.session.drivers import canary
from rankwise.session.drivers.conclusion import conclude
from rankwise.session.drivers.ending import SIGNAL_STATUS, Ending
from rankwise.session.drivers.signals import forwarding_signals
from rankwise.session.drivers.templates import Templates
from rankwise.session.job import Job
from rankwise.session.machines.agent import Agent
from rankwise.session.machines.cluster import Cluster
from rankwise.session.machines.rendezvous import Rendezvous
from rankwise.session.supervisor.blame import judge
from rankwise.session.supervisor.log_files import LogFiles
from rankwise.session.supervisor.loop import run_job
from rankwise.session.supervisor.outcomes import to_outcome
from rankwise.session.supervisor.result import Result
from rankwise.session.supervisor.site import LocalSite, Site
from rankwise.session.supervisor.team import Team
from rankwise.session.torchrun import TorchrunOptions

_WORTH_A_RESTART = ("rank-failed", "rank-crashed")
"""What torchrun would see. A checker's finding would only come again, or be hidden by luck."""


class ScriptRun:
    def __init__(
        self, name: str, job: Job, echo: Echo, options: TorchrunOptions, templates: Templates
    ) -> None:
        """`job.size` is this machine's share of the ranks."""
        self._name = name
        self._job = job
        self._echo = echo
        self._options = options
        self._templates = templates
        self._run_id = options.run_id or str(uuid.uuid4())
        self._log_files: LogFiles | None = None

    def launch(self, rendezvous: Rendezvous | None, settings: Settings) -> Ending:
        job = self._job
        self._templates.fork([job.device], python_threads(), has_run_user_code=False)
        canary.prove(job.scope)  # Before the machines meet, since they would take a silent leader for lost.
        if rendezvous is None:
            return self._lead(job, None)
        from rankwise.session.machines.joining import join

        role = join(rendezvous, job.size, describe_task=lambda _: None)
        if isinstance(role, Agent):
            return self._follow(role, settings)
        ending = Ending(None, 2)
        try:
            ending = self._lead(dataclasses.replace(job, size=role.offered_ranks), role)
            return ending
        finally:
            role.close(ending.exit_status, ending.outcome)

    def _lead(self, whole: Job, cluster: Cluster | None) -> Ending:
        survived: list[Finding] = []
        for attempt in itertools.count():
            result, received = self._try_once(whole, cluster, attempt)
            if attempt == self._options.max_restarts or received:
                break
            errors = [finding for finding in judge(result).findings if finding.severity == "error"]
            if not errors or any(error.code not in _WORTH_A_RESTART for error in errors):
                break
            hint = f"the ranks were started again after this, in attempt {attempt + 1}."
            survived += [replace(error, severity="warning", hint=hint) for error in errors]
        verdict = conclude(whole, result, earlier=survived)
        outcome = to_outcome(self._name, whole, result, verdict)
        status = SIGNAL_STATUS + received[0] if received else int(outcome.status != "passed")
        return Ending(outcome, status, checked=verdict.checked)

    def _try_once(self, whole: Job, cluster: Cluster | None, attempt: int) -> tuple[Result, list[int]]:
        """The result, and the signals that came meanwhile."""
        options, own_ranks = self._options, range(self._job.size)
        sites: list[Site]
        if cluster is None:
            address = options.address or LOOPBACK
            sites = [self._open_site(whole.device, own_ranks, LOOPBACK)]
        else:
            address = cluster.address
            sites = [self._open_site(whole.device, own_ranks, address), *cluster.remote_sites(whole.size)]
        team = Team(sites, address, port=options.port, run_id=self._run_id, attempt=attempt)
        with (
            contextlib.closing(team),
            forwarding_signals(team.signal_all, options.signals, options.shutdown_seconds) as received,
        ):
            return run_job(team, whole, self._echo), received

    def _follow(self, agent: Agent, settings: Settings) -> Ending:
        goodbye = agent.serve(
            make_task=lambda _: self._job.task,
            find_device=lambda name, ranks: choose(name, ranks, settings).device,
            open_site=lambda device, ranks: self._open_site(device, ranks, agent.address),
        )
        return Ending(goodbye.outcome, goodbye.exit_status, "" if agent.is_alone else agent.leader)

    def _open_site(self, device: Device, ranks: range, address: str) -> LocalSite:
        options, templates = self._options, self._templates.for_job(device)
        if self._log_files is None:
            self._log_files = LogFiles(options.logs, options.role, templates[0].scratch)
        return LocalSite(
            templates, ranks, Terminal(), address=address, options=options, log_files=self._log_files
        )
