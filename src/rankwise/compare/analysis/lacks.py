"""What a pass would have needed, and a comparison does not have."""

import math

from msgspec.structs import replace

from rankwise.compare.analysis.checks import Check
from rankwise.compare.analysis.steps import Step, StepJudge
from rankwise.compare.analysis.wording import describe, first_few
from rankwise.records.finding import Finding, locate


class Lacks:
    def __init__(self, judge: StepJudge, *, has_stepped: bool, full_at: float) -> None:
        """`full_at` is the step from which there was no room for inputs and outputs."""
        self._judge = judge
        self._has_stepped = has_stepped
        self._full_at = full_at
        self._error: Finding | None = None
        self._warning: Finding | None = None
        self._has_seen_outputs = False
        self._has_seen_training = False

    def look_at(self, step: Step) -> None:
        self._error = self._error or _first_lack(step, self._judge)
        self._warning = self._warning or _skipped_evaluation(step)
        if not self._has_stepped:
            self._warning = self._warning or _unsummed_result(step)
        confirmed = [check for check in step.checks if check.is_confirmed]
        self._has_seen_outputs |= any(check.key.phase == "forward" for check in confirmed)
        self._has_seen_training |= any(map(self._judge.shows_training, confirmed))

    def findings(self) -> list[Finding]:
        found = [self._error or self._no_evidence(), self._warning, self._no_room()]
        return [finding for finding in found if finding is not None]

    def _no_evidence(self) -> Finding | None:
        if self._has_seen_training or (self._has_seen_outputs and not self._has_stepped):
            return None
        if self._has_seen_outputs:
            hint = "Compare in float32, with a higher learning rate, or over more steps."
            return _lack("no gradient or update could be told from rounding", hint)
        hint = "The program must call a torch.nn.Module or step a torch.optim.Optimizer, in both runs."
        return _lack("nothing was compared", hint)

    def _no_room(self) -> Finding | None:
        if self._full_at == math.inf:
            return None
        message = f"inputs and outputs were not compared from step {self._full_at} on, for lack of room"
        return replace(_lack(message, "Evaluate on fewer batches, or lower --steps."), severity="warning")


def _lack(message: str, hint: str, check: Check | None = None) -> Finding:
    locations = locate(check.expected.entry.line) if check else ()
    return Finding(code="not-compared", message=message, hint=hint, locations=locations)


def _first_lack(step: Step, judge: StepJudge) -> Finding | None:
    parameters = [it for it in step.checks if judge.is_parameter(it.key) and judge.place(it.key).is_used]
    outputs = [it for it in step.checks if it.key.phase == "forward"]
    is_training = any(map(judge.shows_training, step.checks))
    results = [it for it in outputs if it.key.is_evaluation or not is_training]
    gradients = [it for it in step.checks if it.key.phase == "gradient" and judge.shows_training(it)]
    return (
        _broken_reference(step, [*parameters, *results])
        or _unaligned_parameters(step, parameters)
        or _noisy_reference(step, gradients or outputs)
        or _unaligned_results(step, results)
    )


def _skipped_evaluation(step: Step) -> Finding | None:
    """Only a warning, since the run may evaluate where no module call is seen, or with gradients on."""
    outputs = [it for it in step.checks if it.key.phase == "forward" and it.key.is_evaluation]
    if not outputs or any(check.actual for check in outputs):
        return None
    message = f"the reference evaluates before step {step.number}, and the run was not seen to"
    hint = "Check how the interval between evaluations depends on the ranks."
    return replace(_lack(message, hint, outputs[-1]), severity="warning")


def _unsummed_result(step: Step) -> Finding | None:
    """Without training, nothing follows the last output that would show whether the ranks add it up."""
    outputs = [it for it in step.checks if it.key.phase == "forward" and not it.is_scalar]
    if not outputs or not outputs[-1].is_undeclared_sum:
        return None
    message = f"{describe(outputs[-1].key)} agrees only as a sum over the ranks, and no such sum was seen"
    hint = "An all-reduce may be missing. If it is outside the module, pass its result to an nn.Identity."
    return replace(_lack(message, hint, outputs[-1]), severity="warning")


def _broken_reference(step: Step, needed: list[Check]) -> Finding | None:
    if not any(map(_ranks_with_nan, needed)):
        return None
    first = next(filter(_ranks_with_nan, step.checks))
    where = f"{describe(first.key)} on its rank {_ranks_with_nan(first)[0]} at step {step.number}"
    hint = "Mend the program on the reference's ranks first."
    return _lack(f"the reference itself has NaN, first in {where}", hint, first)


def _ranks_with_nan(check: Check) -> list[int]:
    return [piece.rank for piece in check.expected.all if piece.entry.summary.nans]


def _unaligned_parameters(step: Step, parameters: list[Check]) -> Finding | None:
    """Either the gradient or the update will do."""
    aligned = {(it.key.name, it.key.phase == "init") for it in parameters if it.gap is not None}
    missed = [it for it in parameters if (it.key.name, it.key.phase == "init") not in aligned]
    if not missed:
        return None
    names = list(dict.fromkeys(check.key.name for check in missed))
    hint = "Each must have a copy or slices in the run, with the same name or the same initial values."
    return _lack(f"could not align {first_few(names)} with the run at step {step.number}", hint, missed[0])


def _noisy_reference(step: Step, evidence: list[Check]) -> Finding | None:
    """Noise grows with the steps in any training, so only the first must be telling."""
    blind = [check for check in evidence if check.agrees and not check.is_confirmed]
    if step.number > 1 or 2 * len(blind) <= len(evidence):
        return None
    hint = "Seed whatever the program draws from, and check that it does not amplify rounding."
    return _lack("the reference differs so much from its own repeats that any run would agree with it", hint)


def _unaligned_results(step: Step, results: list[Check]) -> Finding | None:
    if not any(check.actual for check in results) or any(check.gap is not None for check in results):
        return None
    hint = "Give the ranks batches that are slices of the reference's, with the same padding."
    return _lack(f"could not align any output of the evaluation at step {step.number}", hint, results[-1])
