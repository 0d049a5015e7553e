"""What sets vccl apart from the gloo beneath it. The conformance suite covers the collectives themselves."""

import os
import time
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from tests.support import run_on_ranks
from tests.virtual.helpers import on_virtual, passes_on
from tests.virtual.test_as_cuda import needs_cpu_or_cuda_wheel

DEVICE = "virtual"


def of_rank(*shape, dtype=torch.float32):
    return torch.full(shape, dist.get_rank() + 1, dtype=dtype, device=DEVICE)


@passes_on(2, backend="vccl", sanitize=False)
def test_it_refuses_what_nccl_refuses():
    peer = 1 - dist.get_rank()
    for call, message in (
        (lambda: dist.all_reduce(torch.ones(2)), "No backend type associated with device type cpu"),
        (lambda: dist.all_gather([torch.ones(2)] * 2, of_rank(2)), "Tensors must be virtual"),
        (lambda: dist.all_reduce(of_rank(2, 3).t()), "must be contiguous"),
        (lambda: dist.isend(of_rank(2, 3)[:, :2], peer), "non-overlapping and dense"),
        (lambda: dist.all_reduce(of_rank(2, dtype=torch.int32), dist.ReduceOp.BOR), "bitwise"),
        (lambda: dist.all_reduce(of_rank(2, dtype=torch.int16)), "not supported"),
        (lambda: dist.all_reduce(of_rank(2).to_sparse()), "sparse"),
        (lambda: dist.all_gather_into_tensor(of_rank(3), of_rank(2)), "world_size times"),
        (lambda: dist.reduce_scatter_tensor(of_rank(1), of_rank(2).double()), "same type"),
    ):
        with pytest.raises((RuntimeError, ValueError, TypeError), match=message):
            call()


@passes_on(2)
def test_it_takes_the_dense_layouts_that_nccl_takes():
    columns = of_rank(2, 3).t()
    with pytest.warns(FutureWarning):
        dist.all_reduce_coalesced([columns])
    assert columns.tolist() == [[3, 3]] * 3
    images = of_rank(2, 2, 2, 2).contiguous(memory_format=torch.channels_last)
    received = torch.empty_like(images)
    dist.all_to_all_single(received, images)
    assert received.mean((1, 2, 3)).tolist() == [1, 2]


@pytest.mark.parametrize("transfer", ["isend", "irecv"])
def test_a_transfer_to_oneself_needs_its_other_half(transfer):
    def program(world):
        dist.batch_isend_irecv([dist.P2POp(getattr(dist, transfer), of_rank(2), world.rank)])

    ran = on_virtual(program)
    assert ran.codes == ["rank-failed"], ran
    assert "only in one batch_isend_irecv with the matching receive" in ran.findings[0].message


@passes_on(2, sanitize=False)
def test_p2p_goes_in_memory_order_and_ignores_tags():
    matrix = torch.arange(4.0, device=DEVICE).view(2, 2)
    if dist.get_rank() == 0:
        dist.send(matrix.t(), 1, tag=1)
    else:
        received = torch.empty_like(matrix)
        dist.recv(received, 0, tag=2)
        assert torch.equal(received, matrix)


@passes_on(3)
def test_reductions_that_gloo_lacks():
    rank = dist.get_rank()
    large, whole, flags = (
        of_rank(2, dtype=torch.float16) * 15_000,
        of_rank(2, dtype=torch.int64) ** 2,
        of_rank(1) > 1,
    )
    dist.all_reduce(large, dist.ReduceOp.AVG)
    dist.all_reduce(whole, dist.ReduceOp.AVG)
    dist.all_reduce(flags)
    assert (large[0].item(), whole[0].item(), flags.view(torch.uint8).item()) == (30_000, 4, 1)

    part = of_rank(rank)
    dist.reduce_scatter(part, [of_rank(size) for size in range(3)], dist.ReduceOp.AVG)
    assert part.tolist() == pytest.approx([2] * rank)
    kept = of_rank(2)
    dist.reduce(kept, 1)
    assert kept.tolist() == [6 if rank == 1 else rank + 1] * 2


@passes_on(3)
def test_uneven_and_empty_parts():
    rank = dist.get_rank()
    parts = [of_rank(size) for size in range(3)]
    dist.all_gather(parts, of_rank(rank))
    assert torch.cat(parts).tolist() == [2, 3, 3]
    received = of_rank(3 * rank, 2)
    dist.all_to_all_single(received, of_rank(3, 2), [rank] * 3, [0, 1, 2])
    assert received[:, 0].tolist() == [sender for sender in (1, 2, 3) for _ in range(rank)]
    dist.all_reduce(of_rank(0))
    dist.broadcast(of_rank(0), 0)
    dist.all_gather_into_tensor(of_rank(0), of_rank(0))


@passes_on(2)
def test_coalesced_collectives():
    import torch.distributed._functional_collectives as functional

    group = dist.group.WORLD
    gathered = functional.all_gather_into_tensor_coalesced([of_rank(1), of_rank(2) * 10], group)
    assert [tensor.tolist() for tensor in gathered] == [[1, 2], [10, 10, 20, 20]]
    inputs = [torch.arange(size, device=DEVICE) for size in (2, 4)]
    scattered = functional.reduce_scatter_tensor_coalesced(inputs, "sum", [0, 0], group)
    assert [tensor.tolist() for tensor in scattered] == [[[0], [0, 2]], [[2], [4, 6]]][dist.get_rank()]


@passes_on(2)
def test_nothing_blocks_before_it_is_needed():
    groups, totals = [dist.new_group(), dist.new_group()], [of_rank(2), of_rank(2) * 10]
    for group in groups:
        dist.barrier(group)
    order = [0, 1] if dist.get_rank() else [1, 0]
    futures = [
        dist.all_reduce(totals[index], group=groups[index], async_op=True).get_future() for index in order
    ]
    for future in futures:
        future.wait()
    assert [total.tolist() for total in totals] == [[3, 3], [30, 30]]


@passes_on(2, sanitize=False)
def test_a_groups_stream_orders_its_collectives_and_a_synchronize_ends_them():
    total = of_rank(2)
    for _ in range(3):
        dist.all_reduce(total, async_op=True)
    torch.accelerator.synchronize()
    assert total.tolist() == [12, 12]


@passes_on(2)
def test_a_list_and_a_tensor_are_the_same_all_gather():
    whole = of_rank(2, 4)
    if dist.get_rank():
        dist.all_gather(list(whole), of_rank(4))
    else:
        dist.all_gather_into_tensor(whole.view(-1), of_rank(4))
    assert whole[:, 0].tolist() == [1, 2]


@pytest.mark.parametrize("backend", ["vccl", "cpu:gloo,virtual:vccl"])
@passes_on(4, init=False)
def test_groups_are_split_from_one_that_is_bound_to_a_device(backend):
    rank = int(os.environ["RANK"])
    torch.accelerator.set_device_index(rank)
    dist.init_process_group(backend, device_id=rank)
    mesh = dist.init_device_mesh(DEVICE, (2, 2))
    pair = dist.new_group([0, 3])
    total = of_rank(1)
    dist.all_reduce(total, group=mesh.get_group(1))
    assert total.item() == [3, 3, 7, 7][rank]
    if rank in (0, 3):
        dist.all_reduce(total, group=pair)
        assert total.item() == 10
    dist.destroy_process_group()


@passes_on(1)
def test_the_profiler_shows_each_collective():
    total = of_rank(2, 3)
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(total)
    shapes = [event.input_shapes for event in profile.function_events if event.name == "vccl:all_reduce"]
    assert shapes == [[[2, 3]]]


@passes_on(2)
def test_p2p_can_be_polled():
    message = of_rank(2)
    work = dist.irecv(message, 0) if dist.get_rank() else dist.isend(message, 1)
    while not work.is_completed():
        time.sleep(0.001)
    work.wait()
    assert message.tolist() == [1, 1]


@passes_on(2)
def test_a_waited_collective_holds_no_memory():
    dist.all_reduce(of_rank(1024), async_op=True).wait()
    dist.all_gather_into_tensor(of_rank(2048), of_rank(1024))
    assert torch.accelerator.memory_stats()["active_bytes.all.current"] == 0


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_that_share_a_device(ranks):
    def program():
        dist.broadcast(torch.ones(2, device=f"virtual:{min(dist.get_rank(), ranks - 2)}"), 0)

    ran = on_virtual(program, ranks=ranks)
    assert ran.codes == ["wrong-device"], ran
    assert (ran.findings[0].severity, ran.findings[0].ranks) == ("error", (ranks - 2, ranks - 1))
    assert all("dist.broadcast" in source for source in ran.sources)


def test_ranks_on_different_machines_may_have_the_same_device_index():
    def program(world):
        os.environ["GROUP_RANK"] = str(world.rank)
        total = torch.ones(2, device="virtual:0")
        dist.all_reduce(total)
        return total.tolist()

    ran = on_virtual(program)
    assert (ran.codes, ran.values) == ([], [[2, 2]] * 2), ran


def test_allocating_on_another_ranks_device_is_a_warning():
    def program():
        stray = torch.ones(2, device="virtual:0")
        total = stray.to(f"virtual:{dist.get_rank()}")
        dist.all_reduce(total)

    ran = on_virtual(program)
    assert [(found.code, found.severity, found.ranks) for found in ran.findings] == [
        ("wrong-device", "warning", (1,))
    ]
    assert ran.sources == ['stray = torch.ones(2, device="virtual:0")']


@pytest.mark.parametrize("devices", [[[1], [0]], [[0, 1], [2, 3]]])
@pytest.mark.parametrize("communicates", [False, True])
def test_a_program_may_share_out_the_devices_its_own_way(devices, communicates):
    def program(world):
        import rankwise.virtual

        rankwise.virtual.install(devices=4)
        dist.init_process_group("vccl")
        dist.barrier()
        tensors = [torch.ones(2, device=f"virtual:{index}") for index in devices[world.rank]]
        for tensor in tensors if communicates else ():
            dist.all_reduce(tensor)

    ran = on_virtual(program, init=False)
    assert not ran.findings, ran


@pytest.mark.parametrize("backend", [None, "vccl", "cpu:gloo,virtual:vccl", "virtual:vccl,cpu:gloo"])
def test_ddp_trains_quietly_however_the_backend_is_named(backend):
    def program(world):
        torch.accelerator.set_device_index(world.rank)
        dist.init_process_group(backend)
        gradients = []
        for group in (None, dist.new_group()):
            layer = torch.nn.Linear(1, 1, device=DEVICE)
            model = torch.nn.parallel.DistributedDataParallel(layer, process_group=group)
            model(of_rank(1)).sum().backward()
            gradients.append(layer.weight.grad.item())
        dist.destroy_process_group()
        return gradients

    ran = on_virtual(program, init=False)
    assert (ran.codes, ran.values) == ([], [[1.5, 1.5]] * 2), ran
    assert "No backend" not in ran.result.transcript.text("stderr")


@passes_on(2)
def test_a_batch_has_one_handle_and_may_include_the_rank_itself():
    sent = [of_rank(2) * 10**peer for peer in range(2)]
    received = [of_rank(2) for _ in range(2)]
    transfers = [dist.P2POp(dist.irecv, received[peer], peer) for peer in range(2)]
    transfers += [dist.P2POp(dist.isend, sent[peer], peer) for peer in range(2)]
    (work,) = dist.batch_isend_irecv(transfers)
    work.wait()
    assert [tensor[0].item() for tensor in received] == [[1, 2], [10, 20]][dist.get_rank()]


@passes_on(2, sanitize=False)
def test_no_call_takes_a_dtype_that_nccl_lacks():
    for dtype in (torch.int16, torch.uint16, torch.uint32, torch.uint64):
        part, whole = (torch.zeros(size, dtype=dtype, device=DEVICE) for size in (2, 4))
        for function, *arguments in (
            (dist.broadcast, part, 0),
            (dist.all_gather_into_tensor, whole, part),
            (dist.all_to_all_single, whole, whole.clone()),
            (dist.isend, part, 1 - dist.get_rank()),
        ):
            with pytest.raises(TypeError, match="data type is not supported"):
                function(*arguments)


@passes_on(2)
def test_the_default_group_is_the_devices_and_still_serves_the_cpu():
    for group in (None, dist.new_group()):
        assert dist.get_backend(group) == "vccl"
        on_host, copy = torch.ones(1), of_rank(1).to("cpu", non_blocking=True)
        dist.all_reduce(on_host, group=group, async_op=True)
        dist.barrier(group)
        assert (on_host.item(), copy.item()) == (2, dist.get_rank() + 1)
        copy = of_rank(1).to("cpu", non_blocking=True)
        dist.all_gather_object([None, None], "anything", group)
        assert copy.item() == dist.get_rank() + 1
        dist.barrier(group, async_op=True).wait()


@passes_on(2)
def test_groups_name_their_backend_and_gloo_takes_device_ids():
    assert dist.new_group(backend="vccl")._get_backend_name() == "vccl"
    dist.barrier(dist.new_group(backend="gloo"), device_ids=[dist.get_rank()])


def sum_with_a_late_rank(world, group):
    total = torch.full((1,), world.rank + 1.0, device=world.device)
    dist.barrier()
    time.sleep(1.5 * world.rank)
    try:
        dist.all_reduce(total, group=group)
        return total.item()
    except RuntimeError as error:
        return "timed out" if "Timed out" in str(error) else str(error)


@pytest.mark.parametrize("device", ["virtual", pytest.param("virtual-cuda", marks=needs_cpu_or_cuda_wheel)])
@pytest.mark.parametrize("is_by_group", [False, True])
def test_a_time_out_can_be_set_and_then_extended_for_one_call(device, is_by_group):
    def program(world):
        group, short = dist.new_group(), timedelta(seconds=0.2)
        dist.all_reduce(torch.ones(1, device=world.device), group=group)
        torch.accelerator.synchronize()
        if is_by_group:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", FutureWarning)  # From torch 2.14 on it has a public name.
                c10d._set_pg_timeout(short, group)
        else:
            group._get_backend(world.device)._set_default_timeout(short)
        c10d._add_ephemeral_timeout_for_all_pgs(timedelta(seconds=60))
        return [sum_with_a_late_rank(world, group) for _ in range(2)]

    assert run_on_ranks(program, device=device, sanitize=False).values[0] == [3, "timed out"]
