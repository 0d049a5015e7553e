"""What a staged copy holds."""

import dataclasses
import io
import threading
from collections import OrderedDict, defaultdict, namedtuple
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st

from rankwise.staging import Stager, StagingError
from tests.staging.states import all_bytes, classes, snapshot, states, tensors_in

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(quantiz|[Ss]parse|nested|TypedStorage|torch.distributed is)"
)

Point = namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True)
class Frozen:
    weight: torch.Tensor
    step: int


class Tagged(torch.Tensor):
    pass


def stage(state):
    return Stager(pin_memory=False, share_memory=True).stage(state)


def sent(state):
    """The state as another process would receive it."""
    return ForkingPickler.loads(ForkingPickler.dumps(state))


@settings(max_examples=150)
@given(states(), st.booleans(), st.booleans())
def test_a_copy_equals_its_source_keeps_its_aliasing_and_ignores_later_writes(state, share_memory, send):
    expected = snapshot(state)
    staged = Stager(pin_memory=False, share_memory=share_memory).stage(state)
    assert all(copy.is_shared() == share_memory for copy in tensors_in(staged))
    staged = sent(staged) if send else staged
    sources, copies = tensors_in(state), tensors_in(staged)
    assert classes(map(id, copies)) == classes(map(id, sources))
    assert classes(t.untyped_storage() for t in copies) == classes(t.untyped_storage() for t in sources)
    for source in sources:
        all_bytes(source).fill_(1)
    assert snapshot(staged) == expected


@settings(max_examples=100)
@given(states())
def test_a_write_to_a_copy_shows_in_the_same_views_as_in_the_source(state):
    staged = stage(state)
    for each in (state, staged):
        first = each["tensors"][0]
        if first.numel():
            first[(0,) * first.dim()] = 1
    assert snapshot(staged) == snapshot(state)


def test_tensors_of_one_shape_are_not_taken_for_one_another():
    def numbers():
        return torch.arange(64.0).view(8, 8)

    for state in (
        [numbers(), numbers().t()],
        [numbers(), torch._neg_view(numbers())],
        [numbers() * 1j, (numbers() * 1j).conj()],
        [torch.ones(16, 1), torch.ones(1, 16).t()],
    ):
        staged = stage(state)
        assert snapshot(staged) == snapshot(state)
        assert [copy.stride() for copy in staged] == [source.stride() for source in state]


def test_views_keep_their_offsets_and_strides():
    base = torch.arange(40_000.0).view(200, 200)
    state = [
        base,
        base[3:, 5::2],
        base.t(),
        base.view(torch.int16)[7],
        torch.ones(1, 3).t(),
        torch.ones(9)[2:],
    ]
    for source, copy in zip(state, stage(state), strict=True):
        assert (copy.storage_offset(), copy.stride()) == (source.storage_offset(), source.stride())


@pytest.mark.parametrize(
    ("cut", "size"),
    [
        (lambda big: [big[5, 4:8]], 16),
        (lambda big: [big[0, :4], big[-1, :4]], 32),
        (lambda big: [big[:, 7]], 8192),
        (lambda big: [big[9, :4].expand(1000, 4)], 16),
    ],
)
def test_a_small_view_does_not_bring_its_storage(cut, size):
    views = cut(torch.arange(2048.0 * 2048).view(2048, 2048))
    staged = stage(views)
    assert snapshot(staged) == snapshot(views)
    assert staged[0].untyped_storage().nbytes() == size


def test_objects_around_tensors_survive():
    weight = torch.ones(3)
    weight.note = {"peer": torch.zeros(2), "self": weight}
    model = torch.nn.BatchNorm1d(2).state_dict()
    state = {
        "frozen": Frozen(weight, 3),
        "point": Point(weight, [1]),
        "model": model,
        "bytes": io.BytesIO(b"abc"),
        "array": np.arange(3),
        "by_tensor": defaultdict(list, {weight: [weight]}),
        "function": lambda: 1,
        "tagged": torch.ones(2).as_subclass(Tagged),
    }
    state["cycle"] = state
    staged = stage(state)
    state["bytes"].write(b"xyz")
    state["array"][:] = 0
    copy = staged["frozen"].weight
    assert copy is not weight
    assert copy is staged["point"].x is copy.note["self"] is staged["by_tensor"][copy][0]
    assert copy.is_shared()
    assert copy.note["peer"].is_shared()
    assert (type(staged["point"]), type(staged["model"]), type(staged["tagged"])) == (
        Point,
        OrderedDict,
        Tagged,
    )
    assert staged["tagged"].is_shared()
    assert staged["model"]._metadata == model._metadata
    assert staged["bytes"].getvalue() == b"abc"
    assert staged["array"].tolist() == [0, 1, 2]
    assert staged["function"] is state["function"]
    assert staged["cycle"] is staged


def test_tensors_that_an_object_makes_or_copies_itself_are_independent():
    class Own:
        def __init__(self, tensor):
            self.tensor = tensor

        def __deepcopy__(self, memo):
            return Own(self.tensor.__deepcopy__(memo))

    generator = torch.Generator().manual_seed(5)
    state = {"own": Own(torch.ones(2, requires_grad=True) * 2), "generator": generator}
    staged = stage(state)
    state["own"].tensor.zero_()
    assert staged["own"].tensor.tolist() == [2, 2]
    assert torch.equal(torch.rand(3, generator=generator), torch.rand(3, generator=staged["generator"]))


def test_parameters_and_results_are_detached():
    weight = torch.nn.Parameter(torch.ones(4, 16))
    for copy in stage([weight, weight * 1]):
        assert (type(copy), copy.requires_grad, copy.sum()) == (torch.Tensor, False, 64)


UNUSUAL = {
    "coo": lambda dense: dense.to_sparse(),
    "uncoalesced": lambda dense: torch.sparse_coo_tensor([[0, 0]], dense[:2], (3, 4)),
    "csr": lambda dense: dense.to_sparse_csr(),
    "csc": lambda dense: dense.to_sparse_csc(),
    "bsr": lambda dense: dense.to_sparse_bsr((2, 2)),
    "per_tensor": lambda dense: torch.quantize_per_tensor(dense, 0.5, 3, torch.quint8),
    "quantized_view": lambda dense: torch.quantize_per_tensor(dense, 0.5, 3, torch.qint32)[1:3],
    "four_bits": lambda dense: torch.quantize_per_tensor(dense, 1.0, 0, torch.quint4x2),
    "per_channel": lambda dense: torch.quantize_per_channel(
        dense, torch.tensor([0.5, 1, 2, 4]), torch.arange(4), 1, torch.qint8
    ),
}


@pytest.mark.parametrize("send", [False, True])
@pytest.mark.parametrize("kind", UNUSUAL)
def test_sparse_and_quantized_tensors(kind, send):
    def values(tensor):
        return (tensor.dequantize() if tensor.is_quantized else tensor.to_dense()).tolist()

    def memory(tensor):
        return tensor if tensor.is_quantized else tensor._values() if tensor.is_sparse else tensor.values()

    source = UNUSUAL[kind](torch.arange(16.0).view(4, 4))
    expected = values(source)
    copy = sent(stage(source)) if send else stage(source)
    all_bytes(memory(source)).zero_()
    assert (copy.layout, copy.dtype, values(copy)) == (source.layout, source.dtype, expected)
    assert memory(copy).is_shared()


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_and_meta_tensors(layout):
    nested = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=layout)
    staged = stage({"nested": nested, "meta": torch.empty(5, device="meta")})
    nested.values().zero_()
    assert [part.tolist() for part in staged["nested"].unbind()] == [[1, 1], [1, 1, 1]]
    assert (staged["meta"].is_meta, staged["meta"].shape) == (True, (5,))


def test_a_storage_may_grow_and_shrink():
    stager, tensor = Stager(pin_memory=False), torch.ones(1)
    for size in (1, 100_000, 3):
        tensor.resize_(size).fill_(size)
        assert torch.equal(stager.stage({"tensor": tensor})["tensor"], tensor)


def test_conjugates_are_saved_as_dcp_save_saves_them(tmp_path):
    number = torch.tensor([1 + 2j])
    state = {"conjugate": number.conj(), "negative": number.conj().imag}
    dcp.async_save(state, checkpoint_id=tmp_path, async_stager=Stager(pin_memory=False)).result()
    loaded = {"conjugate": torch.zeros(1, dtype=torch.complex64), "negative": torch.zeros(1)}
    dcp.load(loaded, checkpoint_id=tmp_path)
    assert (loaded["conjugate"].item(), loaded["negative"].item()) == (1 - 2j, -2)


def freed():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


def too_deep():
    nested = []
    for _ in range(5000):
        nested = [nested]
    return nested


@pytest.mark.parametrize(
    ("make", "cause"),
    [(threading.Lock, "a lock object"), (freed, "has been freed"), (too_deep, "nested past")],
)
def test_a_state_that_cannot_be_copied_is_refused(make, cause):
    with pytest.raises(StagingError, match=cause):
        stage({"bad": make()})
