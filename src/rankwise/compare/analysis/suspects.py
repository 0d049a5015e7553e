"""Weighs a step's inputs and outputs.

Between a model's input and its result, a run may arrange its work in ways that no layout describes. So a
difference there is only a suspect, and is cleared if what is computed from it agrees.
"""

from collections.abc import Iterator, Sequence

from rankwise.compare.analysis.checks import Check
from rankwise.compare.analysis.pairing import Pairing
from rankwise.compare.recording import Key


def without_stages(checks: Sequence[Check], pairing: Pairing) -> list[Check]:
    """A part of a module stands for the whole, as a rank's experts do, if all ranks give it its input."""
    stages = set()
    for check in checks:
        is_everywhere = check.actual is not None and len(check.actual.ranks) == pairing.size
        if check.key.phase == "input" and not (check.agrees and is_everywhere):
            stages.add(check.key.name)
    stages &= pairing.fragments
    return [check for check in checks if not (check.key.is_activation and check.key.name in stages)]


class Activations:
    def __init__(self, checks: Sequence[Check], pairing: Pairing) -> None:
        self._modules = pairing.outline.modules
        self._checks = [check for check in checks if check.key.is_activation and check.actual is not None]
        self._by_call: dict[tuple[str, str, bool], list[Check]] = {}
        for check in self._checks:
            key = check.key
            self._by_call.setdefault((key.name, key.phase, key.is_evaluation), []).append(check)

    def suspects(self) -> list[Check]:
        return [check for check in self._checks if self._is_suspect(check)]

    def is_wrong_result(self, check: Check) -> bool:
        """Whether it is an output that differs, with no later one to vouch for it."""
        key = check.key
        if key.phase != "forward" or not self._is_outermost(key):
            return False
        inputs = self._by_call.get((key.name, "input", key.is_evaluation), [])
        if check.is_only_plausible:
            return any(one.differs and not one.is_scalar and not one.is_reordered for one in inputs)
        # Samples that go in in another order come out in it.
        return self._is_suspect(check) and not (
            check.is_reordered and any(one.is_reordered for one in inputs)
        )

    def _is_suspect(self, check: Check) -> bool:
        key = check.key
        if not check.differs:
            return check.other_extent is not None and self._is_outermost(key)
        enclosing = [key.name] if key.phase == "input" else []
        return not any(self._ends_well(name, key) for name in [*enclosing, *self._callers(key.name)])

    def _is_outermost(self, key: Key) -> bool:
        outputs = (output for name in self._callers(key.name) for output in self._outputs(name, key))
        return not any(output.gap is not None and not output.is_scalar for output in outputs)

    def _ends_well(self, name: str, key: Key) -> bool:
        """A loss is one number, and too easily right."""
        outputs = self._outputs(name, key)
        return bool(outputs) and all(output.is_confirmed and not output.is_scalar for output in outputs)

    def _outputs(self, name: str, key: Key) -> list[Check]:
        return self._by_call.get((name, "forward", key.is_evaluation), [])

    def _callers(self, name: str) -> Iterator[str]:
        seen = {name}
        caller = self._modules[name].caller
        while caller is not None and caller in self._modules and caller not in seen:
            yield caller
            seen.add(caller)
            caller = self._modules[caller].caller
