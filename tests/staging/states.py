"""Random nested states, and ways to look at a staged copy of one."""

from collections import OrderedDict

import torch
from hypothesis import strategies as st

DTYPES = [
    *(torch.float64, torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.complex64, torch.complex128),
    *(torch.int64, torch.int16, torch.uint16, torch.uint8),
]
SHAPES = [(), (0,), (1,), (3, 0, 2), (7,), (16,), (1, 6), (4, 8), (2, 1, 4, 4), (64, 96), (3000, 4)]


@st.composite
def bases(draw):
    dtype, shape = draw(st.sampled_from(DTYPES)), draw(st.sampled_from(SHAPES))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    base = torch.empty(shape, dtype=dtype)
    all_bytes(base).random_(0, 64, generator=generator)  # No such bytes make a NaN.
    return base


@st.composite
def views(draw, tensor):
    for step in draw(
        st.lists(st.sampled_from(["slice", "select", "turn", "expand", "dtype", "sign"]), max_size=3)
    ):
        size = len(tensor) if tensor.dim() else 0
        if step == "slice" and size:
            start = draw(st.integers(0, size))
            tensor = tensor[start : start + draw(st.sampled_from([0, 1, 5, size])) : draw(st.integers(1, 3))]
        elif step == "select" and tensor.numel() and tensor.dim():
            tensor = tensor.select(-1, draw(st.integers(0, tensor.size(-1) - 1)))
        elif step == "turn" and tensor.dim():
            tensor = tensor.transpose(0, -1)
        elif step == "expand":
            tensor = tensor.expand(2, *tensor.shape)
        elif (
            step == "dtype" and size and tensor.stride(-1) == 1 and not (tensor.is_conj() or tensor.is_neg())
        ):
            tensor = tensor.view(torch.uint8)
        elif step == "sign" and tensor.is_complex():
            tensor = tensor.conj() if draw(st.booleans()) else tensor.conj().imag
    return tensor


@st.composite
def states(draw):
    roots = draw(st.lists(bases(), min_size=1, max_size=4))
    tensors = [draw(views(root)) for root in draw(st.lists(st.sampled_from(roots), min_size=1, max_size=6))]
    tensors += [tensor.clone() for tensor in draw(st.lists(st.sampled_from(roots), max_size=3))]
    nested = st.recursive(
        st.sampled_from(tensors) | st.integers() | st.none(),
        lambda inner: (
            st.lists(inner, max_size=3)
            | st.tuples(inner, inner)
            | st.dictionaries(st.sampled_from(["a", "b", 3]), inner).map(OrderedDict)
        ),
        max_leaves=6,
    )
    return {"tensors": tensors, "nested": draw(nested)}


def all_bytes(tensor):
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def leaves(value):
    if isinstance(value, dict):
        value = list(value.values())
    return [leaf for item in value for leaf in leaves(item)] if isinstance(value, list | tuple) else [value]


def snapshot(value):
    """The state as plain Python values, with the type of each container."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.resolve_conj().resolve_neg().tolist()
    if isinstance(value, dict):
        return type(value), [(key, snapshot(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [snapshot(item) for item in value]
    return value


def tensors_in(state):
    return [leaf for leaf in leaves(state) if isinstance(leaf, torch.Tensor)]


def classes(keys):
    """For each key, the position of the first that equals it."""
    keys = list(keys)
    return [keys.index(key) for key in keys]
