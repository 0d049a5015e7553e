"""`rankwise.spawn`: call a function on every rank."""

import atexit
import base64
import contextlib
import inspect
import io
import marshal
import os
import pickle
import sys
import threading
import types
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import cloudpickle
import torch

from rankwise.config.settings import load_project
from rankwise.devices.device import Device
from rankwise.launch.crew import Stream, Terminal
from rankwise.launch.output import Echo
from rankwise.launch.process import shutdown
from rankwise.launch.template import Template
from rankwise.records.finding import FindingError
from rankwise.records.ignoring import ignored_codes, known_codes
from rankwise.session.device_choice import choose, one_device_name
from rankwise.session.drivers import templates
from rankwise.session.job import Job, check_world_size
from rankwise.session.rank.script import debug_on_terminal
from rankwise.session.supervisor.blame import judge
from rankwise.session.supervisor.loop import run_job
from rankwise.session.supervisor.result import Result
from rankwise.session.supervisor.site import LocalSite
from rankwise.session.supervisor.team import Team
from rankwise.support.errors import UsageError

if TYPE_CHECKING:
    from rankwise.session.rank.lifecycle import Rank

Value = TypeVar("Value")

_is_importing = False
_lock = threading.Lock()
_templates: dict[tuple[int, Device], Template] = {}
_jobs: dict[tuple[int, Device], int] = {}


def spawn(fn: Callable[..., Value], *args: object, ranks: int = 2, device: str = "auto") -> list[Value]:
    """Call `fn` in `ranks` new processes that share a default group, and return each one's result.

    `fn` gets a `World` before `args` if it has a parameter left for it. Tensors in the results come back on
    the CPU. A failure raises a `RuntimeError` that names the rank and its line; warnings are warnings.
    """
    if _is_importing:
        raise UsageError("each rank imports the function's module, so that must not call spawn on import")
    settings = load_project(Path.cwd()).settings
    chosen = choose(one_device_name(device), check_world_size(ranks), settings).device
    ignored = known_codes(settings.ignore) | ignored_codes()
    job = Job(FunctionTask.of(fn, *args), chosen, ranks, sanitize=settings.sanitize, ignore=ignored)
    result = run_on_fresh_ranks(job, _echo)
    findings = judge(result).findings
    for finding in findings:
        if finding.severity == "warning":
            warnings.warn(str(finding), stacklevel=2)
    if errors := [finding for finding in findings if finding.severity == "error"]:
        raise FindingError(*errors)
    return returned_values(result)


def run_on_fresh_ranks(job: Job, echo: Echo | None = None) -> Result:
    """From a template that is a new interpreter, so that this process may be in any state."""
    with _lock:
        key = (os.getpid(), job.device)
        if key in _templates:
            _templates[key].collect_exits()
        if key not in _templates or not _templates[key].alive:
            template = Template.start()
            atexit.register(template.close)
            templates.prepare(template, job.device)
            _templates[key], _jobs[key] = template, 0
        _jobs[key] += 1
        if _jobs[key] == templates.MANY_JOBS:
            templates.prepare(_templates[key], job.device, thoroughly=True)
        with contextlib.closing(Team([LocalSite([_templates[key]], range(job.size), Terminal())])) as team:
            return run_job(team, job, echo)


def returned_values(result: Result) -> list[Any]:
    return [
        pickle.loads(base64.b64decode(value)) for state in result.ranks for value in state.values("return")
    ]


@dataclass(frozen=True)
class FunctionTask:
    call: bytes
    path: list[str]
    directory: str
    environment: dict[str, str]

    @classmethod
    def of(cls, function: Callable[..., object], *arguments: object) -> "FunctionTask":
        if not callable(function):
            raise UsageError(f"spawn needs a function, not {function!r}")
        try:
            call = _dumps((function, arguments, _takes_world(function, arguments)))
        except (pickle.PicklingError, TypeError) as error:
            raise UsageError(f"the function or its arguments cannot be sent to the ranks: {error}") from error
        return cls(call, list(sys.path), os.getcwd(), dict(os.environ))

    def prepare(self, rank: "Rank") -> None:
        """The template may be older than the caller's present surroundings."""
        sys.path[:] = self.path
        os.chdir(self.directory)
        os.environ.clear()
        os.environ.update({**self.environment, **rank.environment})
        debug_on_terminal(rank)

    def run(self, rank: "Rank") -> None:
        global _is_importing
        _is_importing = True
        function, arguments, takes_world = pickle.loads(self.call)
        _is_importing = False
        value = function(rank.world, *arguments) if takes_world else function(*arguments)
        if rank.is_forked_child():
            shutdown.leave_fork(None)
        rank.end_instruments()
        rank.send("return", _dumps(value))


def _takes_world(function: Callable[..., object], arguments: tuple[object, ...]) -> bool:
    try:
        signature = inspect.signature(function)
        signature.bind(None, *arguments)
    except (TypeError, ValueError):
        return False
    try:
        signature.bind(*arguments)
    except TypeError:
        return True
    return next(iter(signature.parameters)) == "world"


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, types.CodeType):  # cloudpickle would drop the file name that findings need.
            return marshal.loads, (marshal.dumps(value),)
        # The other side may not have the device, and must not share this side's.
        if type(value) is torch.Tensor and value.device.type not in ("cpu", "meta"):
            return value.detach().cpu().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(value)


def _dumps(value: object) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


def _echo(stream: Stream, text: str) -> None:
    print(text, end="", file=getattr(sys, stream), flush=True)
