"""`rankwise run` from the first fork to the outcome, on one machine or on several."""

import contextlib
import dataclasses
from typing import NamedTuple

from rankwise.config.settings import Settings
from rankwise.devices.device import Device
from rankwise.launch.crew import Terminal
from rankwise.launch.forking import python_threads
from rankwise.launch.network import LOOPBACK
from rankwise.launch.output import Echo
from rankwise.records.checked import Checked
from rankwise.records.run import Outcome
from rankwise.session.device_choice import choose
from rankwise.session.drivers import canary
from rankwise.session.drivers.conclusion import conclude
from rankwise.session.drivers.signals import SIGNAL_STATUS, forwarding_signals
from rankwise.session.drivers.templates import Templates
from rankwise.session.job import Job
from rankwise.session.machines.agent import Agent
from rankwise.session.machines.rendezvous import Rendezvous
from rankwise.session.supervisor.loop import run_job
from rankwise.session.supervisor.outcomes import to_outcome
from rankwise.session.supervisor.site import LocalSite, Site
from rankwise.session.supervisor.team import Team


class Ending(NamedTuple):
    outcome: Outcome | None
    exit_status: int
    reported_on: str = ""
    """The machine that shows the report, if it is not this one."""
    checked: Checked | None = None


def launch(
    name: str, job: Job, echo: Echo, rendezvous: Rendezvous | None, settings: Settings, templates: Templates
) -> Ending:
    """`job.size` is this machine's share of the ranks."""
    templates.fork([job.device], python_threads(), has_run_user_code=False)
    canary.prove(job.scope)  # Before the machines meet, since they would take a silent leader for lost.
    if rendezvous is None:
        return _lead(name, job, echo, [_open_site(templates, job.device, range(job.size))], LOOPBACK)
    from rankwise.session.machines.joining import join

    role = join(rendezvous, job.size, describe_task=lambda _: None)
    if isinstance(role, Agent):
        return _follow(role, job, templates, settings)
    ending = Ending(None, 2)
    try:
        whole = dataclasses.replace(job, size=role.offered_ranks)
        own = _open_site(templates, job.device, range(job.size), role.address)
        ending = _lead(name, whole, echo, [own, *role.remote_sites(whole.size)], role.address)
        return ending
    finally:
        role.close(ending.exit_status, ending.outcome)


def _open_site(templates: Templates, device: Device, ranks: range, address: str = LOOPBACK) -> LocalSite:
    return LocalSite(templates.for_job(device), ranks, Terminal(), address=address)


def _lead(name: str, job: Job, echo: Echo, sites: list[Site], address: str) -> Ending:
    with contextlib.closing(Team(sites, address)) as team, forwarding_signals(team.signal_all) as received:
        result = run_job(team, job, echo)
    verdict = conclude(job, result)
    outcome = to_outcome(name, job, result, verdict)
    status = SIGNAL_STATUS + received[0] if received else int(outcome.status != "passed")
    return Ending(outcome, status, checked=verdict.checked)


def _follow(agent: Agent, job: Job, templates: Templates, settings: Settings) -> Ending:
    goodbye = agent.serve(
        make_task=lambda _: job.task,
        find_device=lambda name, ranks: choose(name, ranks, settings).device,
        open_site=lambda device, ranks: _open_site(templates, device, ranks, agent.address),
    )
    return Ending(goodbye.outcome, goodbye.exit_status, "" if agent.is_alone else agent.leader)
