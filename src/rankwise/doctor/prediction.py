"""Checks the virtual device's predictions: each rule's probe runs on it and on another device."""

import re
from collections import Counter
from collections.abc import Sequence

import msgspec

from rankwise.devices.device import Device
from rankwise.doctor.examination import probe_alone
from rankwise.doctor.rules import RULES, Rule
from rankwise.records.capabilities import Capability, Support
from rankwise.records.finding import Finding
from rankwise.session.device_choice import with_room_for
from rankwise.support.suggest import unknown_name

OUTCOME_WORDS: dict[Support, str] = {
    "works": "works",
    "unsupported": "raises",
    "wrong": "gives a wrong result",
    "hangs": "hangs",
    "crashes": "crashes",
    "untested": "untested",
}


class Trial(msgspec.Struct, frozen=True, kw_only=True):
    """One rule on both devices."""

    name: str
    statement: str
    source: str
    observed: Capability
    predicted: Capability
    agree: bool | None
    """None if the device could not run the probe."""


def rules_named(names: Sequence[str]) -> list[Rule]:
    """All of them if none is named."""
    spelled = [name.lower().replace("-", "_") for name in " ".join(names).replace(",", " ").split()]
    for name in spelled:
        if name not in RULES:
            raise unknown_name("rule", name, list(RULES))
    return [RULES[name] for name in dict.fromkeys(spelled or RULES)]


def try_rule(rule: Rule, device: Device, virtual: Device, seconds: float) -> Trial:
    observed = observe(rule, device, seconds)
    predicted, agree = observed, None
    if observed.support != "untested":
        predicted = observe(rule, virtual, seconds)
        agree = _outcome(rule, observed) == _outcome(rule, predicted)
    return Trial(
        name=rule.name,
        statement=rule.statement,
        source=rule.source,
        observed=observed,
        predicted=predicted,
        agree=agree,
    )


def observe(rule: Rule, device: Device, seconds: float) -> Capability:
    with_room = with_room_for(device, rule.ranks)
    if with_room is None:
        return Capability(rule.name, "untested", f"it needs {rule.ranks} devices")
    return probe_alone(with_room, rule.ranks, rule.name, rule, seconds)


def holds(rule: Rule, seen: Capability) -> bool:
    return _outcome(rule, seen) == (rule.outcome, bool(rule.error))


def _outcome(rule: Rule, seen: Capability) -> tuple[Support, bool]:
    """What happened, and whether it was the rule's own error."""
    is_its_error = seen.support == "unsupported" and bool(rule.error and re.search(rule.error, seen.detail))
    return seen.support, is_its_error


def findings_of(trials: list[Trial], device: Device, virtual: Device) -> list[Finding]:
    findings = []
    for trial in trials:
        if trial.agree is False:
            width = max(len(device.name), len(virtual.name), len("source"))
            details = [
                f"{device.name:<{width}}  {describe(trial.observed)}",
                f"{virtual.name:<{width}}  {describe(trial.predicted)}",
                f"{'source':<{width}}  {trial.source}",
            ]
            message = f"{trial.name}: {trial.statement}"
            findings.append(Finding(code="prediction-differs", message=message, details="\n".join(details)))
    return findings


def row_of(trial: Trial) -> str:
    name = trial.name.ljust(max(map(len, RULES)))
    if trial.agree is None:
        return f"{name}  untested  {trial.observed.detail}"
    observed, predicted = OUTCOME_WORDS[trial.observed.support], OUTCOME_WORDS[trial.predicted.support]
    if trial.agree:
        return f"{name}  same      {observed}"
    return f"{name}  DIFFERS   {observed}; predicted: {predicted}"


def summary_of(trials: list[Trial]) -> str:
    counts = Counter(trial.agree for trial in trials)
    return f"{counts[True]} the same, {counts[False]} different, {counts[None]} untested"


def describe(seen: Capability) -> str:
    words = OUTCOME_WORDS[seen.support]
    return f"{words}: {seen.detail}" if seen.detail else words
