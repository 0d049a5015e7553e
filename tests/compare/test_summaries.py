"""Summaries stand for their tensors however those are cut. No rank is needed."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankwise.compare.analysis.checks import Check
from rankwise.compare.analysis.layouts import Piece, Pieces
from rankwise.compare.recording import LONGEST_AXIS, Key, TensorEntry
from rankwise.compare.summarising import Summariser, regions

KEY = Key(1, "forward", "layer")


def summary_of(values):
    summariser = Summariser(values.shape)
    for region in regions(values.shape):
        summariser.add(region, values[region])
    return summariser.summary("float64")


def check(whole, parts):
    def pieces(arrays):
        held = [Piece(rank, TensorEntry(KEY, summary_of(values))) for rank, values in enumerate(arrays)]
        return Pieces(held, may_be_terms=True)

    result = Check(KEY, pieces([whole]), pieces(parts), noise=1e-13, limit=1e-12)
    result.measure()
    return result


def cut(values, role, count, random):
    if role == "copies":
        return [values.copy() for _ in range(count)]
    if role == "terms":
        terms = [random.normal(size=values.shape) for _ in range(count - 1)]
        return [*terms, values - sum(terms)]
    axis, is_strided = role
    indices = np.arange(values.shape[axis])
    shares = (
        [indices[start::count] for start in range(count)] if is_strided else np.array_split(indices, count)
    )
    return [values.take(share, axis) for share in shares]


roles = st.sampled_from(["copies", "terms"]) | st.tuples(st.integers(0, 2), st.booleans())


@settings(max_examples=60)
@given(st.lists(st.tuples(roles, st.integers(2, 3)), min_size=1, max_size=2), st.integers(0, 1000))
def test_any_grid_of_pieces_agrees_until_one_value_is_changed(grid, seed):
    random = np.random.default_rng(seed)
    whole = random.normal(size=(9, 10, 11))
    parts = [whole]
    for role, count in grid:
        parts = [piece for part in parts for piece in cut(part, role, count, random)]
    assert check(whole, parts).agrees
    parts[random.integers(len(parts))][0, 0, 0] += 1e-6
    assert check(whole, parts).differs


@pytest.mark.parametrize("shape", [(3, LONGEST_AXIS + 2), (LONGEST_AXIS + 2,)])
def test_a_very_long_axis_takes_no_room_and_is_still_compared(shape):
    whole = np.random.default_rng(0).normal(size=shape)
    assert len(summary_of(whole).sums) <= 64
    assert check(whole, np.array_split(whole, 2, axis=-1)).agrees
    assert check(whole, np.array_split(whole * 1.001, 2, axis=-1)).factor == pytest.approx(1.001)


def test_a_copy_that_differs_from_zeros_is_seen():
    assert check(np.zeros(4), [np.zeros(4), np.ones(4)]).differs


def test_a_change_that_leaves_every_sum_alone_is_seen_in_the_magnitudes():
    whole = np.array([[1.0, -1.0], [-1.0, 1.0]])
    assert check(whole, [2 * whole]).factor == pytest.approx(2)


def test_infinities_that_the_reference_has_too_are_no_fault():
    mask = np.triu(np.full((4, 4), -np.inf), 1) + 1
    assert check(mask, np.split(mask, 2)).agrees
    assert check(np.ones((4, 4)), np.split(mask, 2)).ranks_not_finite == [0, 1]
