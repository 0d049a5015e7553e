"""The rules about strides, against brute force."""

import itertools

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rankwise.records.comm import TensorInfo
from rankwise.sanitize.capture.regions import Region, is_dense
from rankwise.sanitize.matching.tensors import Difference, difference

layouts = st.lists(st.tuples(st.integers(0, 4), st.integers(0, 13)), max_size=4).map(
    lambda dims: (tuple(size for size, _ in dims), tuple(stride for _, stride in dims))
)


@st.composite
def dense_layouts(draw, shape=None):
    shape = shape or draw(st.lists(st.integers(1, 4), max_size=4))
    strides, step = [0] * len(shape), 1
    for dim in draw(st.permutations(range(len(shape)))):
        strides[dim] = step if shape[dim] > 1 else draw(st.integers(0, 9))
        step *= shape[dim]
    return tuple(shape), tuple(strides)


def offsets(shape, strides):
    return [sum(map(int.__mul__, index, strides)) for index in itertools.product(*map(range, shape))]


@settings(max_examples=500)
@given(layouts | dense_layouts())
def test_dense_means_that_the_elements_fill_one_block(layout):
    elements = offsets(*layout)
    assert is_dense(*layout) == (sorted(elements) == list(range(len(elements))))
    if elements:
        assert is_dense(*layout) == torch.ops.aten.is_non_overlapping_and_dense(torch.empty_strided(*layout))


@settings(max_examples=400)
@given(layouts | dense_layouts(), st.integers(0, 20), st.integers(0, 60), st.integers(0, 12))
def test_overlap_with_a_block_is_exact(layout, offset, start, length):
    storage = torch.empty(400)
    view, block = Region.of(storage.as_strided(*layout, offset)), Region.of(storage[start : start + length])
    expected = any(start <= offset + element < start + length for element in offsets(*layout))
    assert view.overlaps(block) == block.overlaps(view) == expected


@settings(max_examples=200)
@given(st.data())
def test_layouts_differ_exactly_when_elements_would_move(data):
    one = data.draw(dense_layouts())
    other = data.draw(dense_layouts(one[0])) if one[0] else one
    found = difference(TensorInfo("float32", *one), TensorInfo("float32", *other))
    assert found == (None if offsets(*one) == offsets(*other) else Difference.LAYOUT)
