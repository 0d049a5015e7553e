"""Decides which trials a run needs, and what it means if one is missed."""

from typing import NamedTuple

from rankwise.config.settings import Settings
from rankwise.devices.device import Device
from rankwise.devices.profile import VIRTUAL, VIRTUAL_DEVICES, virtual_name
from rankwise.instruments.host import INSTRUMENT_CRASHED, torch_version
from rankwise.instruments.scope import Scope
from rankwise.records.checked import Checked
from rankwise.records.finding import Finding
from rankwise.session.device_choice import find
from rankwise.session.drivers.canary import cache, trials
from rankwise.session.drivers.canary.trials import Trial

_USUAL = Settings()

_results: dict[str, str | None] = {}
"""What `run_trials` has said of each trial that this process has needed."""


class Proof(NamedTuple):
    findings: list[Finding]
    """An error if a check is lost, unless `instrument-crashed` is ignored."""
    checked: Checked
    """Names the lost checks even then."""


def prove(scope: Scope, *, with_budget: bool = False) -> Proof:
    """Takes seconds for a new build of torch, and afterwards next to nothing.

    That first call starts threads and processes, so make it after any template has been forked.
    """
    device = _stand_in_for(scope.device)
    needed = list(trials.ANYWHERE)
    if device.is_virtual:
        needed += trials.ON_A_VIRTUAL_DEVICE
    if with_budget and not scope.device.is_real:
        needed.append(trials.OF_A_BUDGET)
    needed = [trial for trial in needed if trial.code not in scope.ignored]
    if _untried(needed, device):
        with cache.one_process_at_a_time():
            _try(_untried(needed, device), device)
    lost = {}
    for trial in needed:
        if (instead := _results[_name(trial, device)]) is not None:
            lost[trial.code] = instead
    checked = Checked(not_checked=tuple(f"{code} (lost on this torch)" for code in lost))
    if not lost or INSTRUMENT_CRASHED in scope.ignored:
        return Proof([], checked)
    return Proof([_finding(lost)], checked)


def _stand_in_for(device: Device) -> Device:
    """The trials take no real device from the user's run, and must pass whatever the settings take away."""
    if not device.is_virtual:
        return find("cpu", _USUAL)
    profile = VIRTUAL_DEVICES.get(device.name, VIRTUAL)
    count, memory = _USUAL.virtual_devices, _USUAL.virtual_memory
    return Device(virtual_name(profile), profile.kind, profile.backend, count, memory=memory)


def _name(trial: Trial, device: Device) -> str:
    return f"{trial.code}-on-{device.name}" if trial.is_on_device else trial.code


def _untried(needed: list[Trial], device: Device) -> list[Trial]:
    untried = []
    for trial in needed:
        name = _name(trial, device)
        if name not in _results and cache.was_found(name):
            _results[name] = None
        if name not in _results:
            untried.append(trial)
    return untried


def _try(untried: list[Trial], device: Device) -> None:
    for trial, instead in trials.run_trials(untried, device):
        _results[_name(trial, device)] = instead
        if instead is None:
            cache.note_found(_name(trial, device))


def _finding(lost: dict[str, str]) -> Finding:
    return Finding(
        code=INSTRUMENT_CRASHED,
        message=f"with torch {torch_version()}, Rankwise cannot see {', '.join(lost)}",
        hint="use a version of torch that Rankwise supports, and report this to its maintainers. "
        f"To run without these checks, ignore {INSTRUMENT_CRASHED}.",
        details="\n".join(f"a planted {code} was missed: {instead}" for code, instead in lost.items()),
    )
