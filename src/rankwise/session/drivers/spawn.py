"""`rankwise.spawn`: call a function on every rank."""

import atexit
import base64
import contextlib
import os
import pickle
import sys
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from rankwise.config.settings import load_project
from rankwise.instruments.evidence import enforce
from rankwise.launch.crew import Stream, Terminal
from rankwise.launch.output import Echo
from rankwise.records.finding import FindingError
from rankwise.records.ignoring import ignored_codes, under_settings
from rankwise.session.device_choice import choose, one_device_name
from rankwise.session.drivers import canary
from rankwise.session.drivers.templates import Templates
from rankwise.session.job import Job, check_world_size
from rankwise.session.rank.function import RETURNED, FunctionTask, is_importing
from rankwise.session.supervisor.blame import judge
from rankwise.session.supervisor.loop import run_job
from rankwise.session.supervisor.result import Result
from rankwise.session.supervisor.site import LocalSite
from rankwise.session.supervisor.team import Team
from rankwise.support.errors import UsageError
from rankwise.support.frames import own_packages

if TYPE_CHECKING:
    pass

Value = TypeVar("Value")

_lock = threading.Lock()
_templates: dict[int, Templates] = {}
"""By process id, since a fork cannot use its parent's."""


def spawn(fn: Callable[..., Value], *args: object, ranks: int = 2, device: str = "auto") -> list[Value]:
    """Call `fn` in `ranks` new processes that share a default group, and return each one's result.

    `fn` gets a `World` before `args` if it has a parameter left for it. Tensors in the results come back on
    the CPU. A failure raises a `RuntimeError` that names the rank and its line; warnings are warnings.
    """
    if is_importing():
        raise UsageError("each rank imports the function's module, so that must not call spawn on import")
    settings = load_project(Path.cwd()).settings
    chosen = choose(one_device_name(device), check_world_size(ranks), settings).device
    with under_settings({*settings.packages, *own_packages()}, {*settings.ignore, *ignored_codes()}):
        job = Job(
            FunctionTask.of(fn, *args), chosen, ranks, sanitize=settings.sanitize, ignore=ignored_codes()
        )
        result = run_on_fresh_ranks(job, _echo)
        findings = judge(result).findings + canary.prove(job.scope).findings
    findings = enforce(findings, strict=settings.strict)
    for finding in findings:
        if finding.severity == "warning":
            warnings.warn(str(finding), stacklevel=2)
    if errors := [finding for finding in findings if finding.severity == "error"]:
        raise FindingError(*errors)
    return returned_values(result)


def run_on_fresh_ranks(job: Job, echo: Echo | None = None) -> Result:
    """From a template that is a new interpreter, so that this process may be in any state."""
    with _lock:
        if os.getpid() not in _templates:
            _templates[os.getpid()] = Templates()
            atexit.register(_templates[os.getpid()].close)
        site = LocalSite(_templates[os.getpid()].for_job(job.device), range(job.size), Terminal())
        with contextlib.closing(Team([site])) as team:
            return run_job(team, job, echo)


def returned_values(result: Result) -> list[Any]:
    return [
        pickle.loads(base64.b64decode(value)) for state in result.ranks for value in state.values(RETURNED)
    ]


def _echo(stream: Stream, text: str) -> None:
    print(text, end="", file=getattr(sys, stream), flush=True)
