"""Says what a gap looks like, where it has a shape that points to its cause."""

import math
from typing import NamedTuple

import numpy as np

from rankwise.compare.analysis.blocks import Block, added, gap_between
from rankwise.compare.analysis.checks import Check
from rankwise.compare.analysis.layouts import Pieces
from rankwise.compare.analysis.steps import StepJudge
from rankwise.records.finding import name_ranks

_CLOSE = 0.01


class GapPattern(NamedTuple):
    text: str
    hint: str = ""


class _Case(NamedTuple):
    check: Check
    actual: Pieces
    judge: StepJudge
    world_size: int

    def matches(self, expected: Block, actual: Block) -> bool:
        return expected.shape == actual.shape and gap_between(expected, actual) <= self.check.limit


def pattern_of(check: Check, judge: StepJudge, world_size: int) -> GapPattern | None:
    if check.actual is None:
        return GapPattern(
            f"no rank holds its values, and several hold those of {judge.twin_of(check)}",
            "Ranks that each make or load their own part from the same seed or index get the same part.",
        )
    case = _Case(check, check.actual, judge, world_size)
    for recognise in _RECOGNISERS:
        if pattern := recognise(case):
            return pattern
    return None


def _not_finite(case: _Case) -> GapPattern | None:
    ranks = case.check.ranks_not_finite
    if not ranks:
        return None
    kind = "NaN" if any(piece.entry.summary.nans for piece in case.actual.all) else "infinity"
    return GapPattern(
        f"the first {kind}, on {name_ranks(ranks)}",
        "Look for a division by a count that is zero on one rank, and for memory that was never filled.",
    )


def _extent(case: _Case) -> GapPattern | None:
    extent = case.check.other_extent
    if extent is None:
        return None
    return GapPattern(
        f"the ranks have {extent[1]} rows in all, and the reference has {extent[0]}",
        "A sampler may repeat or drop samples to even the ranks out. If the batch size is per rank, "
        "give the reference the whole batch with --reference-args.",
    )


def _settings(case: _Case) -> GapPattern | None:
    differences = case.check.other_settings
    if not differences:
        return None
    texts = [
        f"{name} is {ours} where the reference has {theirs}" for name, (theirs, ours) in differences.items()
    ]
    return GapPattern(
        f"the optimizer's {' and '.join(texts)}",
        "Check how the schedule and the parameter groups depend on the ranks.",
    )


def _dtype(case: _Case) -> GapPattern | None:
    if not case.check.has_other_dtype:
        return None
    ours, theirs = case.actual.entry.summary.dtype, case.check.expected.entry.summary.dtype
    return GapPattern(
        f"it is {ours} where the reference has {theirs}",
        "Give both runs the same precision. Autocast does not follow the same rules on every device.",
    )


def _zeros(case: _Case) -> GapPattern | None:
    blank = {
        piece.rank
        for piece in case.actual.all
        if not piece.entry.summary.norm and all(piece.entry.summary.shape)
    }
    if not blank or (case.actual.entry.summary.form == "padded" and len(blank) < len(case.actual.ranks)):
        return None
    if case.check.key.phase != "update" or not case.judge.is_parameter(case.check.key):
        return GapPattern(f"it is all zeros on {name_ranks(blank)}")
    if any(piece.entry.settings for piece in case.actual.all):
        return GapPattern(f"it did not change on {name_ranks(blank)}")
    return GapPattern(
        "it did not change, and no optimizer holds it",
        "Check that it requires gradients. Make the optimizer after the model is sharded, "
        "and while none of its parameters is gathered.",
    )


def _only_here(case: _Case) -> GapPattern | None:
    if case.check.key.phase != "update" or any(block.norm for block in case.check.expected.blocks):
        return None
    if not case.judge.is_parameter(case.check.key):
        return None
    return GapPattern(
        "it changed, and in the reference it does not",
        "If it is meant to be frozen, note that a new nn.Parameter of a shard requires gradients again.",
    )


def _dropout(case: _Case) -> GapPattern | None:
    if not case.actual.entry.drew:
        return None
    return GapPattern(
        "the module draws random numbers, and the ranks do not draw the reference's",
        "Ranks that hold the same input must be seeded alike. Ranks that hold different parts of it draw "
        "differently by design: compare with --no-dropout.",
    )


def _scale(case: _Case) -> GapPattern | None:
    factor = case.check.factor
    return None if factor is None else _name_factor(factor, case.world_size)


def _name_factor(factor: float, world_size: int) -> GapPattern:
    text = (
        f"{factor:#.3g} times the reference"
        if abs(factor - 1) > _CLOSE
        else f"{factor:.6f} times the reference"
    )
    for size in range(2, world_size + 1):
        meaning = "the world size" if size == world_size else f"the size of a group of {size} ranks"
        if world_size % size == 0 and math.isclose(factor, size, rel_tol=_CLOSE):
            return GapPattern(
                f"{text}, which is {meaning}", "Look for a sum over ranks that should be a mean."
            )
        if world_size % size == 0 and math.isclose(factor, 1 / size, rel_tol=_CLOSE):
            return GapPattern(
                f"{text}, which is one over {meaning}", "Look for a mean over ranks that should be a sum."
            )
    return GapPattern(
        text, "Look at what scales it: a count of tokens or microbatches, or a norm for clipping."
    )


def _share(case: _Case) -> GapPattern | None:
    parts = case.actual.blocks
    if len(parts) < 2 or len({part.shape for part in parts}) > 1:
        return None
    total = added(parts)
    for expected, _ in case.check.fits:
        for whole, verb in ((total, "sum"), (total.times(1 / len(parts)), "mean")):
            if case.matches(expected, whole):
                return GapPattern(
                    f"one rank's share only, and the {verb} over the ranks is the reference",
                    "An all-reduce is missing, or a partial value is labelled as replicated.",
                )
    return None


def _order(case: _Case) -> GapPattern | None:
    if not case.check.is_reordered:
        return None
    return GapPattern(
        "the same values in another order", "Parts are gathered in another order than they were cut in."
    )


def _bias(case: _Case) -> GapPattern | None:
    key = case.check.key
    bias = case.judge.initial.get(f"{key.name}.bias", case.judge.initial.get("bias"))
    if key.phase != "forward" or bias is None or not bias.fits:
        return None
    values = bias.fits[0][0].axes[-1][0]
    for expected, actual in case.check.fits:
        excess = (actual.axes[-1][0] - expected.axes[-1][0]) / max(1, math.prod(expected.shape[:-1]))
        if excess.shape != values.shape or not values.any():
            continue
        times = round(float(excess @ values / (values @ values)))
        if times and np.linalg.norm(excess - times * values) < 0.2 * np.linalg.norm(excess):
            return GapPattern(
                f"off by the bias, which is added {times + 1} times",
                "Add the bias after the sum over ranks, or on one rank only.",
            )
    return None


def _other_draws(case: _Case) -> GapPattern | None:
    if case.check.key.phase != "init" or not case.judge.is_parameter(case.check.key) or not case.check.fits:
        return None
    expected, actual = case.check.fits[0]
    sums = [piece.entry.summary.sums for piece in case.actual.all]
    if actual.joined and len(set(sums)) == 1:
        return GapPattern(
            "every rank's shard has the same values", "Ranks that draw their own shards need different seeds."
        )
    chance = 4 * expected.norm / math.sqrt(math.prod(expected.shape))
    # The first rank's shard may be the start of the reference's draws.
    kept = max(np.mean(ours == theirs) for ours, theirs in zip(actual.axes, expected.axes, strict=True))
    if actual.spread or abs(actual.norm - expected.norm) > chance or kept > 0.5:
        return None
    return GapPattern(
        "other random values of the same size, as when each rank draws its own shard",
        "If the draws differ by design, compare with --same-weights.",
    )


def _copies(case: _Case) -> GapPattern | None:
    pieces = list(zip(case.actual.all, case.actual.blocks, strict=True))
    for expected, actual in case.check.fits[:1]:
        if actual.spread <= case.check.limit * expected.norm:
            continue
        right = {piece.rank for piece, block in pieces if case.matches(expected, block)}
        text = f"it is right only on {name_ranks(right)}" if right else "the ranks' copies differ"
        if case.check.key.phase == "input":
            return GapPattern(
                text,
                "If the batch size is per rank, give the reference the whole batch with --reference-args.",
            )
        return GapPattern(text)
    return None


_RECOGNISERS = (
    _not_finite,
    _extent,
    _settings,
    _dtype,
    _only_here,
    _zeros,
    _dropout,
    _scale,
    _share,
    _order,
    _bias,
    _other_draws,
    _copies,
)
