"""The planted faults, and how one is run."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from rankwise.devices.device import Device
from rankwise.instruments.host import INSTRUMENT_CRASHED
from rankwise.launch.crew import Terminal
from rankwise.launch.process.program import Program
from rankwise.launch.template import Template, TemplateError
from rankwise.records.finding import Finding
from rankwise.session.drivers.templates import Templates
from rankwise.session.job import Job


class Trial(NamedTuple):
    """`planted.py` has a function for each, named after the code that it must give."""

    code: str
    ranks: int
    is_on_device: bool = False
    seconds: int = 30
    """Only a check that is lost makes its trial last this long."""


# Between them these pass through each place where a checker is attached to torch.
ANYWHERE = (
    Trial("rank-failed", 1),
    Trial("non-dense", 2),  # The dispatcher's operators and their tensors.
    Trial("dtype-mismatch", 2),  # Groups, and the matching of ranks.
    Trial("buffer-race", 2),  # Handles, whose call it is, and the accesses of other operators.
    Trial("lost-gradient", 2),  # Backward.
    Trial("deadlock", 2),  # Waits.
    Trial("out-of-memory", 1),
)
ON_A_VIRTUAL_DEVICE = (Trial("stream-race", 1, is_on_device=True), Trial("host-race", 1, is_on_device=True))
OF_A_BUDGET = Trial("over-budget", 1, is_on_device=True, seconds=900)  # It may compile the allocation tap.


def run_trials(trials: Sequence[Trial], device: Device) -> Iterator[tuple[Trial, str | None]]:
    """Each trial with None if its fault was found, and otherwise with what happened instead.

    The ranks come from a new interpreter, so that nothing in the user's imports can mislead them.
    """
    with (
        tempfile.TemporaryDirectory(prefix="rankwise-") as folder,
        contextlib.closing(Templates()) as templates,
    ):
        script = shutil.copy(Path(__file__).with_name("planted.py"), Path(folder).resolve())
        sources = None
        has_crashed = False
        for trial in trials:
            try:
                sources = sources or templates.for_job(device)
                findings = _run(trial, str(script), device, sources, has_crashed)
            except (TemplateError, OSError) as error:
                yield trial, f"its ranks could not be started: {error}"
                continue
            has_crashed = has_crashed or any(finding.code == INSTRUMENT_CRASHED for finding in findings)
            yield trial, _what_went_wrong(trial, str(script), findings)


def _run(
    trial: Trial, script: str, device: Device, sources: list[Template], is_hurried: bool
) -> list[Finding]:
    """`is_hurried`: a checker has crashed, so a deadlock will most likely never be noticed."""
    from rankwise.session.rank.script import ScriptTask
    from rankwise.session.supervisor.blame import judge
    from rankwise.session.supervisor.loop import run_job
    from rankwise.session.supervisor.site import LocalSite
    from rankwise.session.supervisor.team import Team

    program = Program(script, (trial.code.replace("-", "_"), device.kind))
    seconds = trial.seconds / 10 if is_hurried else trial.seconds
    job = Job(ScriptTask(program), device, trial.ranks, init=False, timeout=seconds, is_script=True)
    with contextlib.closing(Team([LocalSite(sources, range(job.size), Terminal())])) as team:
        return judge(run_job(team, job)).findings


def _what_went_wrong(trial: Trial, script: str, findings: list[Finding]) -> str | None:
    for finding in findings:
        if finding.code == trial.code and any(at.path == script for at in finding.locations):
            return None
    if not findings:
        return "nothing was reported"
    crashes = [finding for finding in findings if finding.code == INSTRUMENT_CRASHED]
    return f"it gave {(crashes or findings)[0].headline}"
