"""What is known of a call is kept for its repeats, and must never pass for a call that differs."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import run_on_ranks


def square():
    return torch.ones(2, 2)


def exchange(rows):
    dist.all_to_all_single(torch.empty(4), torch.ones(4), [2, 2], rows)


def transfer(tag):
    (dist.recv if dist.get_rank() else dist.send)(square(), 1 - dist.get_rank(), tag=tag)


class SumInstead(TorchDispatchMode):
    """Changes a call between the group's method and the sanitizer's kernel."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.c10d.allreduce_.default:
            args = (*args[:2], torch.classes.c10d.ReduceOp(), *args[3:])
        return func(*args, **kwargs or {})


def max_under(mode):
    with mode:
        dist.all_reduce(square(), dist.ReduceOp.MAX)


CHANGES = {
    "shape": ("shape-mismatch", dist.all_reduce, square, lambda: torch.ones(2, 3)),
    "dtype": ("dtype-mismatch", dist.all_reduce, square, lambda: square().int()),
    "order": ("layout-mismatch", dist.all_reduce, square, lambda: square().t()),
    "gaps": ("non-dense", dist.all_reduce, square, lambda: torch.ones(2, 4)[:, :2]),
    "reduction": (
        "argument-mismatch",
        lambda op: dist.all_reduce(square(), op),
        lambda: dist.ReduceOp.SUM,
        lambda: dist.ReduceOp.MAX,
    ),
    "reduction without options": (
        "argument-mismatch",
        lambda op: dist.group.WORLD.allreduce([square()], op).wait(),
        lambda: dist.ReduceOp(dist.ReduceOp.SUM),
        lambda: dist.ReduceOp(dist.ReduceOp.MAX),
    ),
    "reduction under a mode": ("argument-mismatch", max_under, contextlib.nullcontext, SumInstead),
    "root beside a reduction": (
        "argument-mismatch",
        lambda root: dist.reduce(square(), root),
        int,
        lambda: 1,
    ),
    "root": ("argument-mismatch", lambda root: dist.broadcast(square(), root), lambda: 0, lambda: 1),
    "splits": ("argument-mismatch", exchange, lambda: [2, 2], lambda: [1, 3]),
    "tag": ("deadlock", transfer, lambda: 0, lambda: 7),
    "aliasing": (
        "aliased-output",
        lambda outputs: dist.all_gather(outputs, square()),
        lambda: [square(), square()],
        lambda: [square()] * 2,
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_fault_in_the_third_turn_of_a_loop(change):
    code, call, usual, changed = CHANGES[change]

    def program(world):
        for turn in range(3):
            call(changed() if (world.rank, turn) == (1, 2) else usual())

    ran = run_on_ranks(program)
    assert ran.codes == [code], ran


def test_shapes_that_never_repeat_do_not_pile_up():
    def program(world):
        from rankwise._torch.comm import hooks
        from rankwise.sanitize.capture import forms

        forms._MOST_TENSORS = 10
        for length in range(1, 50):
            dist.all_reduce(torch.ones(length))
        return len(hooks._listener._recorder._forms._known)

    (known,) = run_on_ranks(program, ranks=1).values
    assert 0 < known <= 10


@pytest.mark.parametrize("sanitize", [True, False])
def test_calls_go_through_python_only_for_the_sanitizer(sanitize):
    def program(world):
        dist.all_reduce(square())
        return torch._C._dispatch_has_kernel_for_dispatch_key("c10d::allreduce_", "BackendSelect")

    assert run_on_ranks(program, ranks=1, sanitize=sanitize).values == [sanitize]
