"""Reads `@pytest.mark.same_as`, and runs a test that has it against its reference."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import pytest

from rankwise.compare.recording import RunConditions
from rankwise.config.settings import Settings
from rankwise.devices.device import Device
from rankwise.session.device_choice import choose, one_device_name
from rankwise.session.job import Job, check_world_size
from rankwise.session.supervisor.blame import judge
from rankwise.session.supervisor.result import Result
from rankwise.support.errors import UsageError
from rankwise.support.suggest import unknown_name

DESCRIPTION = (
    "same_as(ranks=1, device=None, *, steps, same_weights, no_dropout): "
    "check that a ranks test computes what it does on this many ranks of this device."
)

_POSITIONAL = ("ranks", "device")
_FLAGS = ("same_weights", "no_dropout")
_KEYS = (*_POSITIONAL, "steps", *_FLAGS)


@dataclass(frozen=True)
class SameAs:
    ranks: int
    device: Device
    conditions: RunConditions

    def run(self, job: Job, run: Callable[[Job], Result]) -> tuple[Job, Result]:
        """The job whose result is the test's, which is the reference's if that fails."""
        from rankwise.session.drivers import comparing

        backend = job.backend if self.device == job.device else None
        reference_job = replace(job, device=self.device, size=self.ranks, backend=backend)
        try:
            reference = comparing.make_reference(reference_job, self.conditions, lambda each, _: run(each))
        except comparing.ReferenceFailed as failure:
            if not failure.was_skipped:
                return failure.compared.job, failure.compared.result
            result = run(replace(job, reuse=False))
            if judge(result).skip is None:
                result.findings.append(failure.finding)
            return job, result
        return job, comparing.run_against(reference, job, lambda each, _: run(each)).result


def read_same_as(item: pytest.Item, own_device: Device, settings: Settings) -> SameAs | None:
    mark = item.get_closest_marker("same_as")
    try:
        return None if mark is None else _check(mark, own_device, settings)
    except UsageError as error:
        raise type(error)(f"@pytest.mark.same_as: {error}") from None


def _check(mark: pytest.Mark, own_device: Device, settings: Settings) -> SameAs:
    given = dict(zip(_POSITIONAL, mark.args, strict=False))
    if len(mark.args) > len(given) or given.keys() & mark.kwargs.keys():
        raise UsageError("only ranks and device may be given by position, and each only once")
    given |= mark.kwargs
    for key in given:
        if key not in _KEYS:
            raise unknown_name("argument", key, _KEYS)
        if key in _FLAGS and not isinstance(given[key], bool):
            raise UsageError(f"{key} must be True or False, not {given[key]!r}")
    ranks, device = check_world_size(given.pop("ranks", 1)), given.pop("device", None)
    if not isinstance(device, str | None):
        raise UsageError(f"device must be a name, not {device!r}")
    conditions = RunConditions(**given)
    if type(conditions.steps) is not int or conditions.steps < 1:
        raise UsageError(f"steps must be a whole number from 1 up, not {conditions.steps!r}")
    name = own_device.name if device is None else one_device_name(device)
    return SameAs(ranks, choose(name, ranks, settings).device, conditions)
