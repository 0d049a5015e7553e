"""The memory that each phase of FSDP2 training should need on one rank.

N is all parameters, S a rank's shard of them, B the largest block, R those outside the blocks, and n
the world size.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import nn

from rankwise.memory.analysis.budget import Budget, Term, Waste
from rankwise.memory.analysis.holdings import columns
from rankwise.memory.analysis.kind import Kind
from rankwise.memory.fsdp.model_sizes import Blocks, ModelSizes, Precision, size_model
from rankwise.support.errors import UsageError
from rankwise.support.units import format_size, parse_size

OptimizerChoice = str | int | type[torch.optim.Optimizer] | torch.optim.Optimizer

_STATES = {
    "adadelta": 2,
    "adagrad": 1,
    "adam": 2,
    "adamax": 2,
    "adamw": 2,
    "muon": 1,
    "nadam": 2,
    "radam": 2,
    "rmsprop": 1,
    "sgd": 0,
    "sgd-momentum": 1,
}
_OPTIONS_WITH_STATE = {"SGD": ("momentum",), "RMSprop": ("momentum", "centered")}
_INIT_SLACK = 4 * 10**6
_TOLERANCE = 500_000
"""The bounds hold to the nearest megabyte, so an input of a few bytes does not break a bound of 0."""
_STALE_ALL_GATHER = (
    "FSDP2 itself keeps the previous block's all-gather alive during the next copy-out, which the bound "
    "does not count. Leave room for it with slack=, or reshard after forward."
)


class FsdpBudget(Mapping[str, Budget]):
    """The budgets of `init`, `forward`, `backward`, `optimizer` and `zero_grad`, for `track(phases=...)`."""

    def __init__(self, phases: Mapping[str, Budget]) -> None:
        self._phases = dict(phases)

    def __getitem__(self, phase: str) -> Budget:
        return self._phases[phase]

    def __iter__(self) -> Iterator[str]:
        return iter(self._phases)

    def __len__(self) -> int:
        return len(self._phases)

    @property
    def peak_bytes(self) -> int:
        """The most that any phase of any step needs, with what FSDP2 holds past a bound."""
        return max(each.later_bytes + (each.waste.bytes if each.waste else 0) for each in self.values())

    def __repr__(self) -> str:
        rows = [("phase", "first step", "later steps", "terms")]
        for phase, budget in self.items():
            terms = " + ".join(map(_formula, budget.terms))
            rows.append((phase, format_size(budget.bytes), format_size(budget.later_bytes), terms or "0"))
        notes = [
            f"{phase} can go over by {format_size(budget.waste.bytes)}: {budget.waste.cause}"
            for phase, budget in self.items()
            if budget.waste
        ]
        return "\n".join([*columns(rows, [1, 2]), *notes])


def _formula(term: Term) -> str:
    return f"[{term.formula}]" if term.is_later else term.formula


def fsdp_budget(
    model: nn.Module,
    world_size: int,
    *,
    reshard_after_forward: bool = True,
    offload: object = False,
    optimizer: OptimizerChoice = "adam",
    foreach: bool | None = None,
    optimizer_in_backward: bool = False,
    mixed_precision: object = None,
    blocks: Blocks = None,
    activations: int | str = 0,
    slack: int | str = "18MB",
) -> FsdpBudget:
    """Expected active bytes for each phase, counted from before the model reaches the device.

    `offload` is a bool or an `OffloadPolicy`, and `mixed_precision` a dtype or a `MixedPrecisionPolicy`.
    `optimizer` is a name, a class, an instance, or the number of states for each parameter; `foreach`
    is read from an instance and is otherwise off. `blocks` are the modules, or their classes, that
    `fully_shard` is applied to below the root. `activations` is added to forward and backward.
    """
    if not isinstance(model, nn.Module):
        raise UsageError(f"fsdp_budget needs a torch.nn.Module, not {type(model).__name__}")
    if isinstance(world_size, bool) or not isinstance(world_size, int) or world_size < 1:
        raise UsageError(f"world_size must be a whole number of at least 1, not {world_size!r}")
    if not isinstance(reshard_after_forward, bool):
        raise UsageError("reshard_after_forward must be True or False; resharding to a group is not modelled")
    training = _Training(
        sizes=size_model(model, blocks, world_size, _precision(mixed_precision)),
        world_size=world_size,
        reshards=reshard_after_forward,
        offloads=_offloads(offload),
        states=_count_states(optimizer),
        foreach=_uses_foreach(optimizer) if foreach is None else foreach,
        steps_in_backward=optimizer_in_backward,
        activations=parse_size(activations),
        slack=parse_size(slack),
    )
    phases = (training.init, training.forward, training.backward, training.optimizer, training.zero_grad)
    return FsdpBudget({phase.__name__: phase() for phase in phases})


@dataclass(frozen=True)
class _Training:
    sizes: ModelSizes
    world_size: int
    reshards: bool
    offloads: bool
    states: int
    foreach: bool
    steps_in_backward: bool
    activations: int
    slack: int

    def init(self) -> Budget:
        block, rest = self.sizes.block, self.sizes.rest
        name, moved = ("B", block) if block.stored >= rest.stored else ("R", rest)
        terms = [*self._shards(), Term(name, moved.stored, Kind.PARAMETERS)]
        if self.offloads:
            terms.append(Term(f"{name}/n", moved.shard, Kind.PARAMETERS))
        return self._budget(terms, [], slack=Term("4 MB", _INIT_SLACK))

    def forward(self) -> Budget:
        whole, block, rest = self.sizes[:3]
        waste = None
        if self.reshards:
            # One block's all-gather and its copy-out, while the next all-gather is under way.
            terms = [*self._gathered(), Term("2B", 2 * block.gathered, Kind.COMMUNICATION)]
            root_gather = rest.gathered - block.gathered
        else:
            terms = [
                Term("N", whole.gathered, Kind.PARAMETERS),
                Term("B", block.gathered, Kind.COMMUNICATION),
            ]
            if block.gathered and self.world_size > 1:
                waste = Waste(block.gathered, Kind.COMMUNICATION, _STALE_ALL_GATHER)
            root_gather = 2 * rest.gathered - whole.gathered
        terms = [*self._shards(), *terms, *self._activations(), *self._state(is_later=True)]
        budget = self._budget(terms, [Term("R's all-gather", root_gather, Kind.COMMUNICATION)])
        return replace(budget, waste=waste)

    def backward(self) -> Budget:
        rest, tied = self.sizes.rest, self.sizes.tied
        terms = self._resharding_backward() if self.reshards else self._unresharded_backward()
        extras = [
            Term("R", rest.gradients, Kind.GRADIENTS),
            Term("2 × tied", 2 * tied.gradients, Kind.GRADIENTS),
        ]
        lacking = self._root_reduction() - sum(term.bytes for term in terms + extras)
        extras.append(Term("R's reduce-scatter", lacking, Kind.COMMUNICATION))
        if self.steps_in_backward:
            extras += self._optimizer_temporaries(self.sizes.largest_trained_shard)
        state = self._state(is_later=not self.steps_in_backward)
        return self._budget([*self._shards(), *terms, *self._activations(), *state], extras)

    def _root_reduction(self) -> int:
        """The end of backward, when no parameter is gathered any more and R's gradients are reduced."""
        block, rest = self.sizes.block, self.sizes.rest
        others = sum(term.bytes - rest.trained_shard for term in self._gradients())
        is_cast = rest.reduced != rest.trained_shard * self.world_size
        output = rest.trained_shard + (rest.reduced // self.world_size if is_cast else 0)
        return others + block.reduced + rest.reduced + rest.gradients + output

    def _resharding_backward(self) -> list[Term]:
        block = self.sizes.block
        terms = [
            *self._gathered(),
            Term("B", block.gradients, Kind.GRADIENTS),
            # The next block's all-gather, and the last one's reduce-scatter input.
            Term("2B", block.gathered + block.reduced, Kind.COMMUNICATION),
        ]
        if self.steps_in_backward and not self.offloads:
            terms.append(Term("B/n", block.trained_shard, Kind.GRADIENTS))
        return terms + self._gradients()

    def _unresharded_backward(self) -> list[Term]:
        whole, block = self.sizes[:2]
        # Each block's gathered parameters give way to its sharded gradients, which are usually smaller.
        growth = sum(term.bytes for term in self._gradients()) - whole.gathered
        return [
            Term("N", whole.gathered, Kind.PARAMETERS),
            Term("B", max(block.gradients, block.reduced), Kind.COMMUNICATION),
            Term("B/n", block.trained_shard, Kind.GRADIENTS),
            Term("(S - N)", growth, Kind.GRADIENTS),
        ]

    def optimizer(self) -> Budget:
        extras = [] if self.steps_in_backward else self._optimizer_temporaries(self.sizes.whole.trained_shard)
        return self._budget([*self._shards(), *self._gradients(), *self._state()], extras)

    def zero_grad(self) -> Budget:
        slack = Term("2b", 0 if self.offloads else 2 * self.slack)
        return self._budget([*self._shards(), *self._state()], [], slack=slack, at_end=True)

    def _shards(self) -> list[Term]:
        return [] if self.offloads else [Term("S", self.sizes.whole.shard, Kind.PARAMETERS)]

    def _gradients(self) -> list[Term]:
        stays = not (self.offloads or self.steps_in_backward)
        return [Term("S", self.sizes.whole.trained_shard, Kind.GRADIENTS)] if stays else []

    def _state(self, *, is_later: bool = False) -> list[Term]:
        size = 0 if self.offloads else self.states * self.sizes.whole.trained_shard
        return [Term("S" if self.states == 1 else f"{self.states}S", size, Kind.OPTIMIZER, is_later)]

    def _gathered(self) -> list[Term]:
        block, rest = self.sizes.block, self.sizes.rest
        return [Term("B", block.gathered, Kind.PARAMETERS), Term("R", rest.gathered, Kind.PARAMETERS)]

    def _activations(self) -> list[Term]:
        return [Term("activations", self.activations, Kind.ACTIVATIONS)]

    def _optimizer_temporaries(self, stepped_at_once: int) -> list[Term]:
        if self.offloads or not self.states:
            return []
        if self.foreach:
            return [Term("foreach", stepped_at_once, Kind.TEMPORARIES)]
        return [Term("3 × largest shard", 3 * self.sizes.largest_trained_shard, Kind.TEMPORARIES)]

    def _budget(
        self, terms: list[Term], extras: list[Term], *, slack: Term | None = None, at_end: bool = False
    ) -> Budget:
        """Extras are small in most models, and are left to the slack for as long as they fit in it."""
        slack = slack or Term("b", self.slack)
        extras = [
            term for term in (*extras, Term("buffers", self.sizes.buffers, Kind.OTHER)) if term.bytes > 0
        ]
        if sum(term.bytes for term in extras) <= max(0.9 * slack.bytes, _TOLERANCE / 2):
            extras = []
        kept = tuple(term for term in (*terms, *extras, slack) if term.bytes > 0)
        return Budget(kept, at_end=at_end, tolerance=_TOLERANCE)


def _precision(choice: object) -> Precision:
    if choice is None or isinstance(choice, torch.dtype):
        return Precision(choice)
    if hasattr(choice, "param_dtype") and hasattr(choice, "reduce_dtype"):
        return Precision(choice.param_dtype, choice.reduce_dtype)
    raise UsageError(f"mixed_precision must be a torch.dtype or a MixedPrecisionPolicy, not {choice!r}")


def _offloads(choice: object) -> bool:
    names = {base.__name__ for base in type(choice).__mro__}
    if not isinstance(choice, bool) and "OffloadPolicy" not in names:
        raise UsageError(f"offload must be True, False or an OffloadPolicy, not {choice!r}")
    return choice is True or "CPUOffloadPolicy" in names


def _count_states(choice: OptimizerChoice) -> int:
    if isinstance(choice, int) and not isinstance(choice, bool) and choice >= 0:
        return choice
    if isinstance(choice, torch.optim.Optimizer):
        states = _count_states(type(choice))
        options = _OPTIONS_WITH_STATE.get(type(choice).__name__, ("amsgrad",))
        return states + sum(any(group.get(option) for group in choice.param_groups) for option in options)
    name = choice.__name__ if isinstance(choice, type) else str(choice)
    spelling = "-".join(name.lower().replace("_", " ").split())
    if spelling not in _STATES:
        raise UsageError(
            f"unknown optimizer {name!r}; give its number of states for each parameter, "
            f"or choose from {', '.join(_STATES)}"
        )
    return _STATES[spelling]


def _uses_foreach(choice: OptimizerChoice) -> bool:
    """torch turns `foreach` on by default on an accelerator."""
    if not isinstance(choice, torch.optim.Optimizer):
        return False
    return choice.defaults.get("foreach", False) is not False and not choice.defaults.get("fused")
