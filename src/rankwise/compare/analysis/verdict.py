"""Turns the steps' checks into findings, and an account of what was and was not compared."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec

from rankwise.compare.analysis.checks import Check
from rankwise.compare.analysis.lacks import Lacks
from rankwise.compare.analysis.noise import Noise
from rankwise.compare.analysis.pairing import Pairing
from rankwise.compare.analysis.patterns import GapPattern, pattern_of
from rankwise.compare.analysis.steps import Step, StepJudge
from rankwise.compare.analysis.wording import describe, first_few
from rankwise.compare.recording import Phase, RankRecording
from rankwise.compare.reference import Reference
from rankwise.records.finding import Finding, Location, locate, name_ranks
from rankwise.records.gaps import Gap, Gaps
from rankwise.support.text import count_of

_MOST_POINTS = 4000


class First(msgspec.Struct, frozen=True):
    step: int
    phase: Phase
    name: str


@dataclass
class RunComparison:
    findings: list[Finding] = field(default_factory=list)
    first: First | None = None
    steps: int = 0
    agreed: int = 0
    """The number of tensors that were found to be within the noise."""
    not_compared: dict[str, str] = field(default_factory=dict)
    """Tensors, each with the reason."""
    gaps: Gaps = field(default_factory=lambda: Gaps(()))

    def account(self) -> list[str]:
        """Lines that say what was looked at."""
        over = f", over {count_of(self.steps, 'step')}" if self.steps else ""
        lines = [f"{count_of(self.agreed, 'tensor')} agreed with the reference{over}"]
        by_reason: dict[str, list[str]] = {}
        for name, reason in self.not_compared.items():
            by_reason.setdefault(reason, []).append(name)
        return lines + [f"not compared ({reason}): {first_few(names)}" for reason, names in by_reason.items()]


def compare(reference: Reference, run: Sequence[RankRecording], device: str) -> RunComparison:
    pairing = Pairing(reference.recordings, run)
    full_at = min(recording.full_at_step or math.inf for recording in [*reference.recordings, *run])
    noise = Noise(dict(reference.noise), pairing.expected)
    only_devices_differ = device != reference.device and len(run) == len(reference.recordings)
    judge = StepJudge(pairing, noise, activations_until=full_at, only_devices_differ=only_devices_differ)
    lengths = [max(recording.steps for recording in side) for side in (reference.recordings, run)]
    comparison = RunComparison()
    lacks = Lacks(judge, has_stepped=lengths[0] > 0, full_at=full_at)
    gaps: list[Gap] = []
    last_agreed: Check | None = None
    for step in judge.steps():
        lacks.look_at(step)
        gaps += _gaps(step)
        for check in step.checks:
            if check is step.first:
                break
            if check.is_confirmed:
                comparison.agreed += 1
                last_agreed = check
            else:
                comparison.not_compared.setdefault(describe(check.key), _why_not(check))
        if step.first is None:
            comparison.steps = min(step.number, *lengths)
        else:
            key = step.first.key
            comparison.first = First(key.step, key.phase, key.name)
            comparison.findings.append(_divergence(step, last_agreed, judge, pairing))
    comparison.not_compared |= dict.fromkeys(sorted(pairing.strangers), "only in the run")
    comparison.not_compared |= dict.fromkeys(pairing.unreadable, "its values cannot be read")
    comparison.gaps = Gaps(tuple(gaps[-_MOST_POINTS:]))
    if comparison.first is not None:
        return comparison
    if odd := _rank_of_another_length(reference.recordings, run):
        comparison.first = First(min(odd.steps, lengths[0]) + 1, "update", "optimizer")
        comparison.findings.append(_other_length(odd, reference.recordings, run))
        return comparison
    comparison.findings += lacks.findings()
    if any(recording.was_cut_short for recording in run):
        comparison.not_compared[f"all that follows step {lengths[1]}"] = "the limit of steps"
    return comparison


def _length(recording: RankRecording) -> int:
    """In optimizer steps. One more than was recorded stands for any number more."""
    return recording.steps + recording.was_cut_short


def _rank_of_another_length(
    reference: Sequence[RankRecording], run: Sequence[RankRecording]
) -> RankRecording | None:
    longest = max(run, key=_length)
    if _length(longest) != max(map(_length, reference)):
        return longest
    # A rank that never steps may have no parameters. If it has some, their updates show it.
    usual = {0, *map(_length, reference)}
    return next((recording for recording in run if _length(recording) not in usual), None)


def _other_length(
    odd: RankRecording, reference: Sequence[RankRecording], run: Sequence[RankRecording]
) -> Finding:
    ranks = tuple(recording.rank for recording in run if _length(recording) == _length(odd))
    who = "the run" if len(ranks) == len(run) else name_ranks(ranks)
    longest = max(reference, key=_length)
    taken = "more than " * odd.was_cut_short + count_of(odd.steps, "optimizer step")
    expected = "more than " * longest.was_cut_short + str(longest.steps)
    return Finding(
        code="diverges",
        message=f"{who} took {taken}, and the reference took {expected}",
        hint="Check how the length of an epoch and the accumulation of gradients depend on the ranks.",
        ranks=ranks,
    )


def _why_not(check: Check) -> str:
    if check.actual is None:
        return "only in the reference"
    if check.gap is None:
        return "the pieces do not fit together"
    return "too noisy to tell" if check.agrees else "it differs, but what was computed from it agrees"


def _divergence(step: Step, last_agreed: Check | None, judge: StepJudge, pairing: Pairing) -> Finding:
    check, proof = step.first, step.proof
    assert check is not None
    key = check.key
    pattern = pattern_of(check, judge, pairing.size) or GapPattern("")
    when = f"at step {key.step}"
    if key.is_evaluation:
        when = f"in evaluation after step {key.step - 1}" if key.step > 1 else "in evaluation"
    message = f"{describe(key)} differs from the reference {when}"
    details = []
    if check.differs and check.gap != math.inf:
        details.append(f"gap {check.gap:.2g}, where the reference's own noise is {check.noise:.2g}")
    if last_agreed is not None:
        details.append(f"still agreed: {describe(last_agreed.key)} at step {last_agreed.key.step}")
    if proof is not None and proof is not check:
        details.append(f"it reaches {describe(proof.key)}")
    return Finding(
        code="diverges",
        message=f"{message}: {pattern.text}" if pattern.text else message,
        hint=pattern.hint or "The cause lies between what still agreed and this.",
        ranks=tuple(check.ranks_not_finite or (check.actual.ranks if check.actual else ())),
        locations=_locations(check, pairing),
        details="\n".join(details),
    )


def _locations(check: Check, pairing: Pairing) -> tuple[Location, ...]:
    if check.actual is None:
        return locate(check.expected.entry.line)
    locations: tuple[Location, ...] = ()
    for rank, entry in dict(reversed(check.actual.all)).items():
        locations = locate(entry.line, rank, f"{entry.summary.dtype}{list(entry.summary.shape)}") + locations
    if check.key.phase == "forward":
        locations += locate(pairing.definitions.get(check.key.name))
    return locations


def _gaps(step: Step) -> list[Gap]:
    """The worst of each module's tensors."""
    worst: dict[tuple[str, str], Gap] = {}
    for check in step.checks:
        if check.gap is not None:
            key = check.key
            point = Gap(key.step, key.phase, key.name, min(check.gap, 1e9), check.noise, check.limit)
            earlier = worst.get((key.phase, key.name))
            if earlier is None or point.gap / point.limit > earlier.gap / earlier.limit:
                worst[key.phase, key.name] = point
    return list(worst.values())
