"""Faults that one rank can see before the call."""

import torch
import torch.distributed as dist

from tests.sanitize.programs import BOTH, correct, faulty
from tests.support import run_on_ranks


@faulty("non-dense", devices=BOTH, says="float32[4] strides (3,)")
def test_a_column(world, fixed):
    column = torch.ones(4, 3, device=world.device)[:, 1]
    column = column.contiguous() if fixed else column
    dist.all_reduce(column)  # fault
    assert column.tolist() == [2] * 4


@faulty("non-dense", says="whose elements share memory")
def test_the_expanded_gradient_of_a_sum(world, fixed):
    class Copy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, tensor):
            return tensor.clone()

        @staticmethod
        def backward(ctx, gradient):
            gradient = gradient.contiguous() if fixed else gradient
            dist.all_reduce(gradient)  # fault
            return gradient

    Copy.apply(torch.ones(3, requires_grad=True)).sum().backward()


@faulty("non-dense")
def test_scattering_chunks_of_the_last_dimension(world, fixed):
    chunks = [chunk.contiguous() if fixed else chunk for chunk in torch.ones(2, 4).chunk(2, dim=1)]
    mine = torch.empty(2, 2)
    dist.scatter(mine, chunks if world.rank == 0 else None)  # fault


@faulty("non-dense", says="whose elements share memory")
def test_gathering_into_expanded_tensors(world, fixed):
    parts = [torch.zeros(3 if fixed else 1).expand(3) for _ in range(2)]
    dist.all_gather(parts, torch.ones(3))  # fault


@faulty("aliased-output", devices=BOTH, says="outputs 0 and 1")
def test_one_tensor_many_times(world, fixed):
    parts = [torch.empty(2, device=world.device) for _ in range(2)]
    parts = parts if fixed else parts[:1] * 2
    dist.all_gather(parts, torch.ones(2, device=world.device))  # fault


@faulty("aliased-output")
def test_overlapping_windows_at_the_root(world, fixed):
    whole = torch.empty(8)
    windows = [whole[:4], whole[4:] if fixed else whole[3:7]]
    dist.gather(torch.ones(4), windows if world.rank == 0 else None)  # fault


@faulty("aliased-output", says="cannot run in place")
def test_all_to_all_in_place(world, fixed):
    tokens = torch.ones(4)
    received = torch.empty(4) if fixed else tokens
    dist.all_to_all_single(received, tokens)  # fault


@faulty("aliased-output", says="this rank's slot")
def test_gathering_in_place_from_another_ranks_slot(world, fixed):
    whole = torch.ones(2, 3)
    dist.all_gather_into_tensor(whole.view(-1), whole[world.rank if fixed else 0])  # fault


@correct(devices=BOTH)
def test_legal_uses_of_one_buffer(world):
    whole = torch.ones(2, 4, device=world.device)
    dist.all_gather_into_tensor(whole.view(-1), whole[world.rank])
    dist.reduce_scatter_tensor(whole[world.rank], whole.view(-1))
    dist.all_gather(list(whole), whole[world.rank])
    dist.gather(whole[world.rank], list(whole) if world.rank == 0 else None)
    dist.scatter(whole[world.rank], list(whole) if world.rank == 0 else None)
    dist.all_gather([whole[0, :0], whole[0, :0]], whole[0, :0])


@correct()
def test_lists_that_backends_copy_may_have_gaps(world):
    table = torch.zeros(3, 2)
    dist.all_gather([table[:, 0], table[:, 1]], torch.full((3,), float(world.rank)))
    assert table.tolist() == [[0, 1]] * 3
    total = torch.empty(3)
    dist.reduce_scatter(total, [table[:, 0], table[:, 1]])
    assert total.tolist() == [2 * world.rank] * 3


def test_the_bad_call_does_not_run_and_swallowing_its_error_does_not_help():
    def program(world):
        table = torch.ones(4, 3)
        try:
            dist.all_reduce(table[:, 1])
        except RuntimeError:
            print("untouched" if table.sum() == 12 else "changed")

    ran = run_on_ranks(program)
    assert ran.codes == ["non-dense"]
    assert ran.findings[0].ranks == (0, 1)
    assert ran.stdout.count("untouched") == 2


def test_peers_of_a_rank_that_swallows_its_error_are_stopped():
    def program(world):
        try:
            dist.all_reduce(torch.ones(4, 3)[:, 1] if world.rank else torch.ones(4))
        except RuntimeError:
            dist.recv(torch.ones(1), 0)

    assert run_on_ranks(program, timeout=60).codes == ["non-dense"]
