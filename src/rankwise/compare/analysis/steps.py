"""Checks a run step by step, and decides whether and where it parts from the reference.

Parameters, gradients, updates and the results of evaluation must agree. When one does not, the runs part at
the first suspect before it, or else there.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from rankwise.compare.analysis.checks import Check
from rankwise.compare.analysis.layouts import Pieces
from rankwise.compare.analysis.noise import Noise
from rankwise.compare.analysis.pairing import Pairing
from rankwise.compare.analysis.suspects import Activations, without_stages
from rankwise.compare.precision import spacing
from rankwise.compare.recording import LONGEST_AXIS, Key, TensorPlace


@dataclass
class Step:
    number: int
    checks: list[Check]
    """In the order in which the tensors were computed."""
    first: Check | None = None
    proof: Check | None = None
    """The tensor that had to agree and did not. It is `first`, or follows from it."""


class StepJudge:
    def __init__(
        self, pairing: Pairing, noise: Noise, *, activations_until: float, only_devices_differ: bool
    ) -> None:
        self.initial: dict[str, Check] = {}
        self._pairing = pairing
        self._noise = noise
        self._activations_until = activations_until
        self._only_devices_differ = only_devices_differ
        self._gradient_gaps: dict[str, float] = {}
        self._harmless: set[tuple[str, str, str]] = set()
        self._has_stand_ins = _has_stand_ins(pairing)
        self._keys: dict[int, list[Key]] = {}
        for key in pairing.expected:
            self._keys.setdefault(key.step, []).append(key)

    def steps(self) -> Iterator[Step]:
        """Up to the one in which the runs part."""
        for number in sorted(self._keys):
            checks = [self._check(key) for key in self._in_order(number) if self._counts(key)]
            checks = [it for it in checks if not self._is_stand_in(it.key) or self._is_paired(it.key)]
            step = Step(number, without_stages(checks, self._pairing))
            self._judge(step)
            yield step
            if step.first is not None:
                return
            updates = [it for it in step.checks if it.key.phase == "update" and self.is_parameter(it.key)]
            self._noise.accept_updates(
                (it.key, it.gap or 0.0, it.fits[0][0].norm) for it in updates if it.fits
            )

    def place(self, key: Key) -> TensorPlace:
        return self._pairing.outline.tensors[key.name][0]

    def is_parameter(self, key: Key) -> bool:
        return not key.is_activation and self.place(key).is_parameter

    def shows_training(self, check: Check) -> bool:
        """Whether it is a gradient or update that would have shown a wrong forward pass."""
        if check.key.phase == "init" or not self.is_parameter(check.key) or check.gap is None:
            return False
        return any(block.norm for block in check.expected.blocks)

    def twin_of(self, check: Check) -> str | None:
        """For a parameter that no rank holds, one like it that several do: they have taken the same part."""
        if check.actual is not None or not self.place(check.key).is_used or self._pairing.strangers:
            return None
        pattern = re.sub(r"\d+", "", check.key.name)
        for key, pieces in self._pairing.actual.items():
            if key.phase == "init" and len(pieces) > 1 and re.sub(r"\d+", "", key.name) == pattern:
                return key.name
        return None

    def _in_order(self, number: int) -> list[Key]:
        keys = self._keys[number]
        gradients = [key for key in reversed(keys) if key.phase == "gradient"]
        initial, updates = ([key for key in keys if key.phase == phase] for phase in ("init", "update"))
        return [*initial, *(key for key in keys if key.is_activation), *gradients, *updates]

    def _counts(self, key: Key) -> bool:
        if key.is_activation:
            return key.step < self._activations_until and key.name in self._pairing.outline.modules
        if key.name not in self._pairing.outline.tensors:
            return False
        if key.phase == "update" and not self.is_parameter(key):
            # Whole-number buffers count calls, which microbatches multiply.
            is_real = spacing(self._pairing.expected[key][0].entry.summary.dtype) > 0
            return is_real and key.name in self.initial and self.initial[key.name].agrees
        return True

    def _is_stand_in(self, key: Key) -> bool:
        return self._has_stand_ins and not key.is_activation and not self.place(key).module

    def _is_paired(self, key: Key) -> bool:
        """Whether a stand-in's values show that it stands for the same in both runs."""
        initial = self.initial.get(key.name)
        if initial is None or not initial.is_confirmed or not initial.fits or initial.fits[0][0].is_constant:
            return False
        # One total is too little to tell Adam's changes of sign from a fault.
        return key.phase != "update" or max(initial.fits[0][0].shape) <= LONGEST_AXIS

    def _check(self, key: Key) -> Check:
        may_be_terms = key.is_activation or (key.phase == "update" and not self.is_parameter(key))
        found = self._pairing.actual.get(key)
        expected = Pieces(self._pairing.expected[key], may_be_terms=may_be_terms)
        actual = Pieces(found, may_be_terms=may_be_terms) if found else None
        check = Check(key, expected, actual, self._noise.of(key), self._noise.limit(key))
        is_adaptive = expected.entry.settings.get("optimizer") != "SGD"
        if key.phase == "update" and self.is_parameter(key) and is_adaptive:
            check.limit = self._noise.limit_for_adaptive_update(key, self._gradient_gaps.get(key.name))
        initial = None if key.is_activation else self.initial.get(key.name)
        check.measure(in_order=initial is not None and initial.shows_order)
        if key.phase == "init":
            self.initial[key.name] = check
        elif key.phase == "gradient":
            gap = check.noise if check.gap is None else min(check.gap, check.limit)
            self._gradient_gaps[key.name] = max(gap, self._gradient_gaps.get(key.name, 0.0))
        return check

    def _judge(self, step: Step) -> None:
        activations = Activations(step.checks, self._pairing)
        is_training = any(map(self.shows_training, step.checks))
        for index, check in enumerate(step.checks):
            is_result = check.key.is_evaluation or not is_training
            if self._is_wrong(check) or (is_result and activations.is_wrong_result(check)):
                earlier = set(step.checks[:index])
                step.proof = check
                step.first = self._cause(step, check, [it for it in activations.suspects() if it in earlier])
                if self._is_stand_in(check.key):  # It has no name that the user would know.
                    named = (it for it in step.checks[index:] if not self._is_stand_in(it.key))
                    step.proof = next(filter(self._is_wrong, named), check)
                return
        self._harmless.update(map(_identity, activations.suspects()))

    def _is_wrong(self, check: Check) -> bool:
        key = check.key
        if key.phase == "init":
            return self.is_parameter(key) and (check.differs or self.twin_of(check) is not None)
        if key.is_activation:
            return (
                self._only_devices_differ
                and key.phase == "forward"
                and (check.differs or check.has_other_dtype)
            )
        return check.differs or bool(check.other_settings)

    def _cause(self, step: Step, proof: Check, suspects: list[Check]) -> Check:
        key = proof.key
        gradients = [it for it in step.checks if it.key.phase == "gradient" and self.shows_training(it)]
        sound = sum(gradient.is_confirmed for gradient in gradients)
        # A wrong forward pass spoils nearly every gradient.
        if key.phase == "init" or (not key.is_activation and 2 * sound > len(gradients)):
            return proof
        suspects = [it for it in suspects if _identity(it) not in self._harmless]
        if key.is_activation:
            suspects = [it for it in suspects if it.key.is_evaluation == key.is_evaluation]
        elif sound or proof.factor is not None:
            # Experts are sent their tokens in any order, and often with padding.
            suspects = [it for it in suspects if it.differs and not it.is_reordered]
        buffers = [it for it in self.initial.values() if it.differs and not self.is_parameter(it.key)]
        if buffers and (suspects or key.is_activation):
            return buffers[0]
        return suspects[0] if suspects else proof


def _identity(check: Check) -> tuple[str, str, str]:
    return check.key.phase, check.key.name, check.key.slot


def _has_stand_ins(pairing: Pairing) -> bool:
    """An optimizer may hold copies or flat shards of the modules' parameters, cut in a way of its own."""
    for side in (pairing.expected, pairing.actual):
        for key, pieces in side.items():
            if key.phase != "update" or any(piece.entry.settings for piece in pieces):
                continue
            if any(piece.entry.base_norm and piece.entry.summary.norm for piece in pieces):
                return True
    return False
