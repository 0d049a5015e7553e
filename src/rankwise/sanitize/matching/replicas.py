"""Compares digests of values that should be equal on the members of a group."""

import math
from dataclasses import dataclass, field

from rankwise.records.comm import Replicas
from rankwise.records.finding import Finding, locate, name_ranks
from rankwise.sanitize.matching.calls import Group

_TOLERANCE = 1e-7
_MOST_OPEN = 256
_MOST_NAMES = 3
_WORDING = {
    "parameters": (
        "data-parallel parameters differ between {ranks}{when}: {names}",
        "start from equal parameters, run every forward pass through the wrapper, and change parameters, "
        "gradients and learning rates alike on all ranks.",
    ),
    "checkpoint": (
        "the checkpoint keeps only one copy of values that differ between {ranks}: {names}",
        "values that are not sharded are taken to be equal on all ranks. Put the rank into the key.",
    ),
    "gradient": (
        "backward passes through {names} with different gradients on {ranks}, and they are not summed",
        "autograd does not follow this call, so each rank misses the others' share. "
        "Use a differentiable collective.",
    ),
    "dtensor": (
        "a DTensor marked Replicate() holds different values on {ranks}",
        "from_local does not compare or copy. Give those ranks the same data, or pass run_check=True.",
    ),
}


@dataclass(slots=True)
class _Sample:
    first_rank: int
    first: Replicas
    count: int = 0
    differing: dict[int, Replicas] = field(default_factory=dict)
    names: dict[str, None] = field(default_factory=dict)


class ReplicaCheck:
    def __init__(self) -> None:
        self._open: dict[tuple[str, str, str, int], _Sample] = {}
        self._diverged: dict[tuple[str, str, str], _Sample] = {}

    def add(self, rank: int, event: Replicas, group: Group) -> None:
        values = (event.group, event.kind, event.name)
        key = (*values, -1 if event.last else event.step)
        sample = self._open.setdefault(key, _Sample(rank, event))
        sample.count += 1
        if names := _differing(sample.first, event):
            sample.differing[rank] = event
            sample.names.update(dict.fromkeys(names))
            # Parameters that differ only at the end were changed after training, which is the user's right.
            if not (event.last and event.step == sample.first.step > 0):
                self._diverged.setdefault(values, sample)
        if sample.count == len(group.members):
            del self._open[key]
            if not sample.differing:
                # They have been brought together again, as local SGD does.
                self._diverged.pop(values, None)
        elif len(self._open) > _MOST_OPEN:
            del self._open[next(iter(self._open))]

    def findings(self) -> list[Finding]:
        """One for each kind of value and line."""
        samples = reversed(self._diverged.values())
        return [_finding(sample) for sample in {(s.first.kind, s.first.routes): s for s in samples}.values()]


def _differing(one: Replicas, other: Replicas) -> list[str]:
    return [
        name
        for name, digest in other.digests.items()
        if name in one.digests and not all(map(_close, digest, one.digests[name]))
    ]


def _close(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=_TOLERANCE) or (math.isnan(one) and math.isnan(other))


def _finding(sample: _Sample) -> Finding:
    events = dict(sorted({sample.first_rank: sample.first, **sample.differing}.items()))
    names = [sample.first.labels.get(name, name) for name in sample.names]
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    message, hint = _WORDING[sample.first.kind]
    return Finding(
        code="lost-gradient" if sample.first.kind == "gradient" else "replica-divergence",
        severity="warning",
        message=message.format(
            ranks=name_ranks(events), when=_when(events), names=", ".join(names[:_MOST_NAMES]) + more
        ),
        hint=hint,
        ranks=tuple(events),
        locations=tuple(
            at for rank, event in events.items() for route in event.routes for at in locate(route, rank)
        ),
    )


def _when(events: dict[int, Replicas]) -> str:
    steps = sorted({event.step for event in events.values()})
    if len(steps) > 1:
        return f", which made between {steps[0]} and {steps[-1]} optimizer steps"
    return f" after optimizer step {steps[0]}" if steps[0] else ""
