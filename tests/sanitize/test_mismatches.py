"""Calls that meet and do not fit."""

import time

import pytest
import torch
import torch.distributed as dist

from tests.sanitize.programs import BOTH, correct, faulty
from tests.support import run_on_ranks


@faulty(
    "layout-mismatch", devices=BOTH, says="rank 0 sends a column-major tensor and rank 1 receives it as row"
)
def test_a_transpose_is_sent(world, fixed):
    weight = torch.ones(4, 4, device=world.device)
    if world.rank == 0:
        dist.send(weight.t().contiguous() if fixed else weight.t(), 1)  # fault
    else:
        dist.recv(weight, 0)


@faulty("layout-mismatch")
def test_channels_last_on_one_rank(world, fixed):
    image = torch.ones(2, 3, 4, 4)
    if fixed or world.rank:
        image = image.to(memory_format=torch.channels_last)
    dist.all_reduce(image)  # fault


@faulty("layout-mismatch", says="in scatter")
def test_scattering_transposes(world, fixed):
    parts = [torch.ones(3, 2) if fixed else torch.ones(2, 3).t() for _ in range(2)]
    mine = torch.empty(3, 2)
    dist.scatter(mine, parts if world.rank == 0 else None)  # fault


@faulty("layout-mismatch", says="rows of this one interleave")
def test_all_to_all_on_a_transpose(world, fixed):
    heads = torch.ones(4, 2) if fixed else torch.ones(2, 4).t()
    dist.all_to_all_single(torch.empty_like(heads), heads)  # fault


@faulty("shape-mismatch", ranks=3, devices=BOTH, says="float32[4] on ranks 0, 1, float32[3] on rank 2")
def test_a_short_last_batch(world, fixed):
    mine = torch.ones(4 if fixed or world.rank < 2 else 3, device=world.device)
    dist.all_gather_into_tensor(mine.new_empty(3 * len(mine)), mine)  # fault


@faulty("shape-mismatch")
def test_the_same_size_with_swapped_dimensions(world, fixed):
    table = torch.ones((2, 3) if fixed or world.rank else (3, 2))
    dist.broadcast(table, 0)  # fault


@faulty("shape-mismatch", says="in gather, rank 1 sends float32[2]")
def test_a_gather_list_of_the_roots_size(world, fixed):
    mine = torch.ones(3 if fixed or world.rank == 0 else 2)
    dist.gather(mine, [torch.empty(3), torch.empty(3)] if world.rank == 0 else None)  # fault


@faulty("shape-mismatch")
def test_a_long_message_to_a_receive_from_any_source(world, fixed):
    if world.rank == 0:
        dist.recv(torch.empty(8 if fixed else 4))  # fault
    else:
        dist.send(torch.ones(8), 0)


@faulty("shape-mismatch")
def test_object_lists_of_different_lengths(world, fixed):
    objects = ["a", "b"] if fixed or world.rank == 0 else [None]
    dist.broadcast_object_list(objects, 0)  # fault


@faulty("dtype-mismatch", devices=BOTH)
def test_a_count_that_is_a_float_on_one_rank(world, fixed):
    count = torch.tensor(0.0 if fixed or world.rank else 0, device=world.device)
    dist.all_reduce(count)  # fault


@faulty("dtype-mismatch", ranks=3, says="rank 2 sends int32[2]")
def test_one_sender_of_many_has_another_dtype(world, fixed):
    if world.rank == 0:
        for _ in range(2):
            dist.recv(torch.empty(2))  # fault
    else:
        dist.send(torch.ones(2, dtype=torch.float32 if fixed or world.rank == 1 else torch.int32), 0)


@faulty("op-mismatch", devices=BOTH, says="all_reduce on rank 0, broadcast on rank 1")
def test_an_extra_collective(world, fixed):
    tensor = torch.ones(2, device=world.device)
    if fixed or world.rank == 0:
        dist.all_reduce(tensor)  # fault
    dist.broadcast(tensor, 0)


@faulty("op-mismatch", says="all_gather_object on rank 1")
def test_a_tensor_gather_meets_an_object_gather(world, fixed):
    if fixed or world.rank == 0:
        dist.all_gather([torch.empty(2), torch.empty(2)], torch.ones(2))  # fault
    dist.all_gather_object([None, None], "done")


@faulty("op-mismatch", says="rank 1 made the call while handling ValueError: no such file (raised at")
def test_a_barrier_in_finally_does_not_hide_the_error(world, fixed):
    try:
        if world.rank == 1 and not fixed:
            raise ValueError("no such file")
        dist.all_reduce(torch.ones(1))  # fault
    finally:
        dist.barrier()


@faulty("argument-mismatch", devices=BOTH, says="root 0 on rank 0, root 1 on rank 1")
def test_each_rank_names_itself_as_root(world, fixed):
    tensor = torch.ones(2, device=world.device)
    dist.broadcast(tensor, 0 if fixed else world.rank)  # fault


@faulty("argument-mismatch", says="SUM on rank 0, MAX on rank 1")
def test_reduce_ops_differ(world, fixed):
    tensor = torch.ones(2)
    dist.reduce(tensor, 0, dist.ReduceOp.MAX if world.rank and not fixed else dist.ReduceOp.SUM)  # fault


@faulty("argument-mismatch", says="input splits [1, 3]")
def test_send_counts_used_as_receive_counts(world, fixed):
    routing = [[1, 3], [2, 2]]
    sends = routing[world.rank]
    receives = [row[world.rank] for row in routing] if fixed else sends
    dist.all_to_all_single(torch.empty(sum(receives), 2), torch.ones(4, 2), receives, sends)  # fault


@faulty("group-mismatch", ranks=4, devices=BOTH)
def test_each_rank_creates_only_its_own_group(world, fixed):
    for members in ([0, 1], [2, 3]):
        if fixed or world.rank in members:
            dist.new_group(members)  # fault


@faulty("group-mismatch")
def test_one_member_never_creates_the_group(world, fixed):
    if fixed or world.rank == 0:
        dist.new_group([0, 1])  # fault
    dist.barrier()


@correct(ranks=4)
def test_harmless_ways_to_make_groups(world):
    half = dist.new_group([0, 1] if world.rank < 2 else [2, 3], use_local_synchronization=True)
    alone = dist.new_group([world.rank])
    pair, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    for group in (half, alone, pair):
        dist.broadcast(torch.ones(2), group=group, group_src=0)
    dist.destroy_process_group(pair)
    dist.barrier()


@correct(devices=BOTH)
def test_ends_that_differ_harmlessly(world):
    ours = world.rank == 0
    dist.broadcast(torch.ones((2, 3) if ours else (6,), device=world.device), 0)
    dist.all_reduce(torch.ones(() if ours else (1,), device=world.device))
    floats = torch.ones(4, device=world.device)
    dist.broadcast(floats if ours else floats.view(torch.uint8), 0)
    dist.all_reduce(torch.ones(2, dtype=torch.complex64, device=world.device))
    if ours:
        dist.all_gather(list(torch.empty(2, 4, device=world.device)), floats)
    else:
        dist.all_gather_into_tensor(torch.empty(8, device=world.device), floats)


@correct()
def test_what_only_gloo_offers(world):
    matrix = torch.ones(3, 2) if world.rank else torch.ones(2, 3).t()
    dist.all_gather([torch.empty(3, 2), torch.empty(3, 2)], matrix)
    dist.all_reduce(torch.eye(3)[: world.rank + 1].sum(0).to_sparse())
    dist.monitored_barrier()
    if world.rank == 0:
        for work in [dist.isend(torch.ones(size), 1, tag=size) for size in (1, 2)]:
            work.wait()
    else:
        for size in (2, 1):
            dist.recv(torch.empty(size), 0, tag=size)


@faulty("dtype-mismatch")
def test_checks_go_on_after_a_refusal_that_the_program_expects(world, fixed):
    with pytest.raises((RuntimeError, ValueError)):
        dist.all_gather([torch.empty(3), torch.empty(3)], torch.ones(2))
    dist.all_reduce(torch.ones(1, dtype=torch.float32 if fixed or world.rank else torch.int32))  # fault


@correct()
def test_an_expected_refusal_on_one_rank(world):
    if world.rank == 0:
        with pytest.raises((RuntimeError, ValueError)):
            dist.all_gather([torch.empty(3), torch.empty(3)], torch.ones(2))
    dist.all_reduce(torch.ones(1))
    dist.barrier()


def test_a_mismatch_is_named_without_waiting_for_a_slow_third_rank():
    def program(world):
        if world.rank == 2:
            time.sleep(100)
        dist.all_reduce(torch.ones(1 + world.rank))

    assert run_on_ranks(program, ranks=3, timeout=60).codes == ["shape-mismatch"]


@faulty("shape-mismatch", devices=("virtual",))
def test_tags_do_not_reorder_messages_where_the_backend_ignores_them(world, fixed):
    sizes = (1, 2) if fixed or world.rank == 0 else (2, 1)
    transfer = dist.irecv if world.rank else dist.isend
    ops = [dist.P2POp(transfer, torch.ones(n, device=world.device), 1 - world.rank, tag=n) for n in sizes]
    for work in dist.batch_isend_irecv(ops):  # fault
        work.wait()
