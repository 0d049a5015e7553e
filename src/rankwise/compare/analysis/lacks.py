"""What a pass would have needed, and a step does not have."""

from rankwise.compare.analysis.checks import Check
from rankwise.compare.analysis.steps import Step, StepJudge
from rankwise.compare.analysis.wording import describe, first_few
from rankwise.records.finding import Finding, locate


def lack(message: str, hint: str, check: Check | None = None) -> Finding:
    locations = locate(check.expected.entry.line) if check else ()
    return Finding(code="not-compared", message=message, hint=hint, locations=locations)


def first_lack(step: Step, judge: StepJudge) -> Finding | None:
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


def _broken_reference(step: Step, needed: list[Check]) -> Finding | None:
    if not any(map(_ranks_with_nan, needed)):
        return None
    first = next(filter(_ranks_with_nan, step.checks))
    where = f"{describe(first.key)} on its rank {_ranks_with_nan(first)[0]} at step {step.number}"
    hint = "Mend the program on the reference's ranks first."
    return lack(f"the reference itself has NaN, first in {where}", hint, first)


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
    return lack(f"could not align {first_few(names)} with the run at step {step.number}", hint, missed[0])


def _noisy_reference(step: Step, evidence: list[Check]) -> Finding | None:
    """Noise grows with the steps in any training, so only the first must be telling."""
    blind = [check for check in evidence if check.agrees and not check.is_confirmed]
    if step.number > 1 or 2 * len(blind) <= len(evidence):
        return None
    hint = "Seed whatever the program draws from, and check that it does not amplify rounding."
    return lack("the reference differs so much from its own repeats that any run would agree with it", hint)


def _unaligned_results(step: Step, results: list[Check]) -> Finding | None:
    if not any(check.actual for check in results) or any(check.gap is not None for check in results):
        return None
    hint = "Give the ranks batches that are slices of the reference's, with the same padding."
    return lack(f"could not align any output of the evaluation at step {step.number}", hint, results[-1])
