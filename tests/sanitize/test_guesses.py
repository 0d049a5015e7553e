"""What is guessed from a program's source does not hang on how the program is spelled."""

import functools
import sys

import pytest
import torch
import torch as th
import torch.distributed as dist
from torch import cat as joined
from torch import empty as blank
from torch import nn
from torch.distributed import P2POp as Transfer
from torch.distributed import all_reduce as add_up
from torch.distributed import isend as post
from torch.distributed.tensor import DTensor, Replicate

from rankwise._torch.comm.decorators import require_decorators_at_home
from rankwise._torch.patching import TorchChangedError
from rankwise.sanitize.guesses.source import find_call
from tests.sanitize.programs import correct, faulty
from tests.support import run_on_ranks


def scores(world, fixed):
    return {name: torch.ones(1) for name in ("ab" if fixed or world.rank else "ba")}


@faulty("order-mismatch")
def test_order_under_an_alias(world, fixed):
    metrics = scores(world, fixed)
    for name in metrics:
        add_up(metrics[name])  # fault


@faulty("order-mismatch")
def test_order_through_a_partial_and_an_annotation(world, fixed):
    metrics, highest = scores(world, fixed), functools.partial(dist.all_reduce, op=dist.ReduceOp.MAX)
    for name in metrics:
        value: torch.Tensor = metrics[name]
        highest(value)  # fault


@faulty("order-mismatch")
def test_order_of_a_gather_that_returns_its_result(world, fixed):
    from torch.distributed.nn.functional import all_gather

    metrics = scores(world, fixed)
    for name in metrics:
        all_gather(metrics[name], dist.group.WORLD)  # fault


@faulty("order-mismatch")
def test_order_through_a_decorator_of_torchs(world, fixed):
    @torch.no_grad()
    def total(value):
        dist.all_reduce(value)  # fault

    metrics = scores(world, fixed)
    for name in metrics:
        total(metrics[name])


def test_a_decorator_that_has_moved_is_an_error(monkeypatch):
    require_decorators_at_home()
    monkeypatch.setattr(torch.no_grad, "__call__", lambda self, function: lambda: function())
    with pytest.raises(TorchChangedError, match=r"torch\.utils\._contextlib"):
        require_decorators_at_home()


def test_a_call_is_remembered_only_while_its_names_mean_the_same():
    def own_call():
        return find_call(sys._getframe(1))

    def look(join):
        return own_call(), join

    first, second, third = (look(join)[0] for join in (torch.cat, torch.stack, torch.cat))
    assert (first.torch_names, second.torch_names) == ({"join": "cat"}, {"join": "stack"})
    assert third is first


@faulty("order-mismatch")
def test_order_of_the_second_call_on_a_line(world, fixed):
    metrics, count = scores(world, fixed), torch.ones(1)
    for name in metrics:
        _ = dist.all_reduce(count), dist.all_reduce(metrics[name])  # fault


@faulty("lost-result", severity="warning")
def test_a_lost_result_under_aliases(world, fixed):
    parts = [torch.ones(2), torch.ones(2)]
    add_up(parts[0]) if fixed else add_up(joined(parts))  # fault


@faulty("lost-result", severity="warning")
def test_a_lost_result_under_another_name_for_torch(world, fixed):
    parts = [torch.ones(2), torch.ones(2)]
    add_up(parts[0]) if fixed else add_up(th.stack(parts))  # fault


@correct()
def test_a_copy_that_is_only_sent_under_an_alias(world):
    table, received, peer = torch.ones(2, 2), torch.ones(2, 2), 1 - world.rank
    batch = [Transfer(post, table.t().contiguous(), peer), Transfer(dist.irecv, received, peer)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()


@faulty("replica-divergence", severity="warning")
def test_a_replica_beside_a_word_in_a_comment_and_a_name(world, fixed):
    not_empty = torch.full((4,), 0.0 if fixed else float(world.rank))  # never empty
    DTensor.from_local(not_empty, world.mesh(), [Replicate()])  # fault


@faulty("replica-divergence", severity="warning")
def test_a_replica_that_was_made_empty_and_then_filled(world, fixed):
    local = torch.empty(4)
    local.fill_(0 if fixed else world.rank)
    DTensor.from_local(local, world.mesh(), [Replicate()])  # fault


@correct()
def test_a_replica_that_holds_nothing_yet(world):
    def replicate(local):
        return DTensor.from_local(local, world.mesh(), [Replicate()])

    buffers = {name: blank(4) for name in "ab"}
    for buffer in buffers.values():
        buffer.numpy()[:] = world.rank  # What the memory happened to hold.
    replicate(buffers["a"])


def exchange(world):
    mine, theirs = torch.full((1,), world.rank + 1.0), torch.zeros(1)
    if world.rank == 0:
        dist.all_reduce(mine)
        dist.all_reduce(theirs)
    else:
        dist.all_reduce(theirs)
        dist.all_reduce(mine)
    assert theirs.item() == 2 - world.rank


def test_the_names_of_variables_never_fail_a_run():
    ran = run_on_ranks(exchange)
    assert [finding.severity for finding in ran.findings] == ["warning"]
    assert "names of the variables alone" in ran.findings[0].hint


@faulty("shape-mismatch", says="the same calls in different orders")
def test_sizes_that_met_their_partners_before(world, fixed):
    for sizes in ([4, 6], [4, 6] if fixed or world.rank else [6, 4]):
        for size in sizes:
            dist.all_to_all_single(torch.empty(size), torch.ones(size))  # fault


@faulty("shape-mismatch", says="the same calls in different orders")
def test_keys_of_different_sizes(world, fixed):
    metrics = {"loss": torch.ones(1), "counts": torch.ones(3)}
    for name in sorted(metrics, reverse=not fixed and world.rank == 1):
        dist.all_reduce(metrics[name])  # fault


@faulty("shape-mismatch", says="Pad to a common size")
def test_a_last_batch_that_is_short_on_one_rank(world, fixed):
    for size in (4, 4 if fixed or world.rank else 2):
        dist.all_to_all_single(torch.empty(size), torch.ones(size))  # fault


@faulty("replica-divergence", severity="warning", says="step 1: Sequential.1.bias")
def test_a_parameter_is_named(world, fixed):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(torch.ones(2)).sum().backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
    model[1].bias.grad += 0 if fixed else world.rank
    optimizer.step()  # fault
