"""The communication sanitizer. With all its codes off it still runs on reused ranks, to see leaks."""

from rankwise.records.codes.communication import CODES
from rankwise.records.instrument import Instrument, Watcher
from rankwise.sanitize.matching import Matcher
from rankwise.session.job import Job


def preload(_device: object) -> None:
    from rankwise.sanitize import capture

    capture.preload()


def instrument(job: Job) -> Instrument | None:
    from rankwise.sanitize import capture

    return capture.Sanitizer() if _is_wanted(job) else None


def watcher(job: Job) -> Watcher | None:
    return Matcher(job.size) if _is_wanted(job) else None


def _is_wanted(job: Job) -> bool:
    return job.reuse or (job.sanitize and any(code.name not in job.ignore for code in CODES))
