"""A comparison's runs: the reference, its disturbed repeats, and the run that is judged."""

import dataclasses
import enum
import tempfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import msgspec

from rankwise.compare.analysis.noise import measure_noise
from rankwise.compare.analysis.verdict import RunComparison, compare
from rankwise.compare.capture.observer import weights_of
from rankwise.compare.recording import REPEATS, RankRecording, RunConditions
from rankwise.compare.reference import Reference
from rankwise.instruments.evidence import enforce
from rankwise.records.codes import code_names
from rankwise.records.finding import Finding, has_error
from rankwise.records.ignoring import is_ignored
from rankwise.session.job import Job
from rankwise.session.rank.observed import ObservedTask
from rankwise.session.supervisor.blame import judge
from rankwise.session.supervisor.result import Result


class RunPurpose(enum.Enum):
    REFERENCE = "the reference"
    NOISE = "a repeat of the reference, to measure its noise"
    RUN = "the run"


Runner = Callable[[Job, RunPurpose], Result]


class Compared(NamedTuple):
    job: Job
    """The last that ran."""
    result: Result
    """It has the comparison's findings."""
    comparison: RunComparison


class ReferenceFailed(Exception):
    def __init__(self, job: Job, result: Result, purpose: RunPurpose) -> None:
        self.was_skipped = judge(result).skip is not None
        what = "was skipped" if self.was_skipped else "failed"
        message = f"{purpose.value} {what}, so there is nothing to compare with"
        hint = f"The program must also run with a world size of {job.size} on {job.device.name}."
        self.finding = Finding(code="not-compared", message=message, hint=hint)
        self.compared = Compared(job, result, RunComparison())
        result.findings.append(self.finding)


def make_reference(job: Job, conditions: RunConditions, run: Runner) -> Reference:
    first = _record_reference(job, RunPurpose.REFERENCE, run, ObservedTask(job.task, conditions))
    # The repeats' tensors are written to behind the program's back, which the instruments would report.
    unchecked = dataclasses.replace(job, sanitize=False, ignore=code_names() - {"timeout"})
    repeats = (
        _record_reference(
            unchecked, RunPurpose.NOISE, run, ObservedTask(job.task, conditions, jitter_seed=seed)
        )
        for seed in range(REPEATS)
    )
    return Reference(
        device=job.device.name,
        torch=version("torch"),
        conditions=conditions,
        recordings=first,
        noise=list(measure_noise(first, repeats).items()),
    )


def run_against(reference: Reference, job: Job, run: Runner) -> Compared:
    """A run that fails is not compared."""
    task = ObservedTask(job.task, reference.conditions, weights=weights_of(reference.recordings))
    result, recordings = _record(job, RunPurpose.RUN, run, task)
    if recordings is None:
        return Compared(job, result, RunComparison())
    comparison = compare(reference, recordings, job.device.name)
    result.findings += [finding for finding in comparison.findings if not is_ignored(finding, job.ignore)]
    result.attachments.append(comparison.gaps)
    return Compared(job, result, comparison)


def _record_reference(job: Job, purpose: RunPurpose, run: Runner, task: ObservedTask) -> list[RankRecording]:
    result, recordings = _record(job, purpose, run, task)
    # A checker's finding need not keep the recording from being written.
    findings = enforce(judge(result).findings, strict=job.strict)
    if recordings is None or (purpose is RunPurpose.REFERENCE and has_error(findings)):
        raise ReferenceFailed(job, result, purpose)
    return recordings


def _record(
    job: Job, purpose: RunPurpose, run: Runner, task: ObservedTask
) -> tuple[Result, list[RankRecording] | None]:
    with tempfile.TemporaryDirectory(prefix="rankwise-compare-") as folder:
        task = dataclasses.replace(task, folder=folder)
        result = run(dataclasses.replace(job, task=task, reuse=False), purpose)
        files = [Path(folder, str(rank)) for rank in range(job.size)]
        if all(file.exists() for file in files):
            return result, [msgspec.msgpack.decode(file.read_bytes(), type=RankRecording) for file in files]
    verdict = judge(result)
    if verdict.skip is None and not verdict.failed:
        message = f"a rank of {purpose.value} ended before its recording was written"
        result.findings.append(
            Finding(code="not-compared", message=message, hint="Do not end with os._exit.")
        )
    return result, None
