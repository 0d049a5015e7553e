"""Programs on a backend that only queues its calls, as NCCL does. vccl stands in for it."""

import subprocess
import sys
import threading
import time
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from tests.sanitize.programs import correct, faulty
from tests.support import outside_environment, run_on_ranks, run_script

VIRTUAL = ("virtual",)
LONGER_THAN_A_PROOF = 1.5
SKIPS_ON_ONE_RANK = """
import os, time, pytest, torch, torch.distributed as dist

@pytest.mark.ranks(2, timeout=60)
def test_skips(world):
    dist.barrier()
    if world.rank == 0:
        # NCCL does not notice that a peer has gone, so a child keeps this rank's sockets open.
        if os.fork() == 0:
            time.sleep(100)
            os._exit(0)
        pytest.skip("on one rank")
    total = torch.ones(1, device=world.device)
    dist.all_reduce(total)
    total.item()
"""
ON_REUSED_RANKS = f"""
import time, pytest, torch, torch.distributed as dist

pytestmark = pytest.mark.ranks(3, reuse=True, timeout=60)

@pytest.fixture(scope="module")
def connected():
    dist.barrier()

@pytest.mark.parametrize("delay", [0, {LONGER_THAN_A_PROOF}])
def test_batch(world, connected, delay):
    message = torch.ones(1, device=world.device)
    if world.rank < 2:
        time.sleep(delay * world.rank)
        transfer = dist.P2POp(dist.isend if world.rank else dist.irecv, message, 1 - world.rank)
        dist.batch_isend_irecv([transfer]).pop().wait()
        message.item()
"""


def ones(world):
    return torch.ones(2, device=world.device)


def connect(world, *groups):
    """Makes the communicators of these groups, and of the pair of ranks 0 and 1."""
    for group in groups:
        dist.barrier(group)
    (dist.recv if world.rank else dist.send)(ones(world), 1 - world.rank)


def batch(*transfers):
    for work in dist.batch_isend_irecv([dist.P2POp(*transfer) for transfer in transfers]):
        work.wait()


@faulty("deadlock", devices=VIRTUAL, says="queued behind it")
def test_both_post_the_receive_first(world, fixed):
    peer, sent, received = 1 - world.rank, ones(world), ones(world)
    if fixed:
        batch((dist.irecv, received, peer), (dist.isend, sent, peer))
        return
    for work in [dist.irecv(received, peer), dist.isend(sent, peer)]:  # fault
        work.wait()


@faulty("deadlock", ranks=3, devices=VIRTUAL, says="to make its communicator")
def test_a_ring_of_first_transfers(world, fixed):
    right, left = (
        (dist.isend, ones(world), (world.rank + 1) % 3),
        (dist.irecv, ones(world), (world.rank - 1) % 3),
    )
    order = (left, right) if fixed and world.rank == 0 else (right, left)
    for work in [start(tensor, peer) for start, tensor, peer in order]:  # fault
        work.wait()


@pytest.mark.parametrize("is_connected", [False, True])
def test_a_batch_meets_only_a_batch(is_connected):
    def program(world):
        if is_connected:
            connect(world, None)
        if world.rank == 0:
            batch((dist.isend, ones(world), 1))
        else:
            dist.recv(ones(world), 0)

    ran = run_on_ranks(program, device="virtual")
    assert ran.codes == ["deadlock"], ran
    assert (
        ran.findings[0].message == "rank 0's send is in a batch and rank 1's recv is not, so they never meet"
    )


@faulty("missing-rank", ranks=3, devices=VIRTUAL, says="rank 2 finished without joining the first batch")
def test_a_first_batch_on_part_of_a_group(world, fixed):
    if fixed:
        dist.barrier()
    if world.rank < 2:
        batch((dist.irecv if world.rank else dist.isend, ones(world), 1 - world.rank))  # fault


@faulty("deadlock", devices=VIRTUAL, says="first call in a group")
def test_first_calls_on_two_groups_in_opposite_orders(world, fixed):
    groups = [dist.new_group(), dist.new_group()]
    for group in groups if fixed else ():
        dist.barrier(group)
    works = []
    for group in groups[:: 1 if world.rank else -1]:
        works.append(dist.all_reduce(ones(world), group=group, async_op=True))  # fault
    for work in works:
        work.wait()


def test_a_bound_device_makes_one_communicator_early():
    def program(world):
        torch.accelerator.set_device_index(world.rank)
        dist.init_process_group("vccl", device_id=world.rank)
        message = ones(world) * world.rank
        if world.rank == 1:
            batch((dist.isend, message, 0))
        elif world.rank == 0:
            dist.recv(message, 1)
        return message[0].item()

    ran = run_on_ranks(program, ranks=3, device="virtual", init=False)
    assert (ran.codes, ran.values) == ([], [1, 1, 2]), ran


def through_a_side_stream(total):
    side = torch.Stream(total.device)
    side.wait_stream(torch.accelerator.current_stream())
    side.record_event().synchronize()


HOST_WAITS = {
    "item": lambda total: (total * 2).sum().item(),
    "tolist": lambda total: total.tolist(),
    "nonzero": lambda total: total.nonzero(),
    "a copy to the device": lambda total: torch.ones(2).to(total.device),
    "the device": lambda total: torch.accelerator.synchronize(),
    "the stream": lambda total: torch.get_device_module().current_stream().synchronize(),
    "an event of another stream": through_a_side_stream,
}


def wait_in_opposite_orders(world, wait):
    groups = [dist.new_group(), dist.new_group()]
    connect(world, *groups)
    for group in groups[:: 1 if world.rank else -1]:
        total = ones(world)
        dist.all_reduce(total, group=group, async_op=True).wait()
        HOST_WAITS[wait](total)


@pytest.mark.parametrize("wait", HOST_WAITS)
def test_a_host_that_waits_for_its_device_waits_for_the_queued_calls(wait):
    ran = run_on_ranks(wait_in_opposite_orders, wait, device="virtual")
    assert ran.codes == ["deadlock"], ran
    assert "blocked here" in str(ran.findings[0])


@pytest.mark.parametrize("wait", ["item", "the device", "the stream"])
def test_waits_are_seen_on_a_device_whose_trace_lacks_them(wait):
    """As on XPU."""

    def program(world):
        from torch.cuda import _gpu_trace as trace

        from rankwise.devices import profile

        profile._adopted[:] = [replace(profile.VIRTUAL, traces_host_waits=False)]
        dist.barrier()
        for waits in (trace.StreamSynchronizationCallbacks, trace.DeviceSynchronizationCallbacks):
            waits.callback_list.clear()
        wait_in_opposite_orders(world, wait)

    ran = run_on_ranks(program, device="virtual")
    assert ran.codes == ["deadlock"], ran


def test_ranks_that_destroy_a_group_with_its_calls_unanswered():
    ran = run_script(
        """
        import os, torch, torch.distributed as dist
        rank = int(os.environ["RANK"])
        torch.accelerator.set_device_index(rank)
        dist.init_process_group("vccl", device_id=rank)
        dist.send(torch.ones(1, device="virtual"), 1 - rank)
        dist.destroy_process_group()
        """,
        device="virtual",
    )
    assert ran.codes == ["deadlock"], ran


@faulty("missing-rank", devices=VIRTUAL, says="recv from rank 0")
def test_a_receive_that_is_still_queued_when_the_test_ends(world, fixed):
    connect(world)
    if world.rank == 1:
        dist.recv(ones(world), 0)  # fault
    elif fixed:
        dist.send(ones(world), 1)


@faulty("thread-race", devices=VIRTUAL)
def test_threads_reach_a_group_in_opposite_orders(world, fixed):
    def reduce():
        dist.all_reduce(ones(world))  # fault

    connect(world, None)
    logger = threading.Thread(target=reduce, name="logger")
    steps = [reduce, lambda: (logger.start(), logger.join())]
    for step in steps[:: 1 if fixed or world.rank else -1]:
        step()


@correct(devices=VIRTUAL)
def test_a_slow_rank_behind_queued_calls(world):
    groups, totals = [dist.new_group(), dist.new_group()], [ones(world), ones(world)]
    connect(world, *groups)
    dist.all_reduce(totals[world.rank], group=groups[world.rank], async_op=True).get_future()
    if world.rank == 0:
        time.sleep(LONGER_THAN_A_PROOF)
    dist.all_reduce(totals[1 - world.rank], group=groups[1 - world.rank])
    assert totals[1 - world.rank].tolist() == [2, 2]


@correct(devices=VIRTUAL)
def test_a_communicator_runs_its_calls_in_turn(world):
    totals = [ones(world) for _ in range(3)]
    works = [dist.all_reduce(total, async_op=True) for total in totals]
    works[-1].wait()
    assert sum(totals).tolist() == [6, 6]
    dist.all_reduce(totals[0], async_op=True)
    dist.all_reduce(totals[1])
    assert totals[0].tolist() == [4, 4]
    if world.rank == 0:
        dist.isend(totals[2], 1)
    else:
        dist.recv(totals[2], 0)
    dist.barrier()


@faulty("buffer-race", devices=VIRTUAL)
def test_the_last_handle_covers_only_its_own_group(world, fixed):
    other, totals = dist.new_group(), [ones(world), ones(world)]
    first = dist.all_reduce(totals[0], async_op=True)
    dist.all_reduce(totals[1], group=None if fixed else other, async_op=True).wait()
    totals[0].sum()  # fault
    first.wait()


@faulty("buffer-race", devices=VIRTUAL, says="written while isend")
def test_a_dropped_send_still_reads_its_buffer(world, fixed):
    message = ones(world)
    if world.rank == 1:
        dist.recv(message, 0)
        return
    dist.isend(message.clone() if fixed else message, 1)
    message.zero_()  # fault


@faulty("buffer-race", devices=VIRTUAL, says="written by batch_isend_irecv")
def test_the_calls_of_a_batch_run_side_by_side(world, fixed):
    buffers = [ones(world), ones(world)] if fixed or world.rank else [ones(world)] * 2
    transfers = [dist.P2POp(dist.isend if world.rank else dist.irecv, one, 1 - world.rank) for one in buffers]
    dist.batch_isend_irecv(transfers).pop().wait()  # fault


@faulty("host-race", devices=VIRTUAL)
def test_sampling_the_replicas_is_no_wait_of_the_programs(world, fixed):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2).to(world.device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loss = model(ones(world)).sum()
    loss.backward()
    logged = loss.detach().to("cpu", non_blocking=not fixed)
    optimizer.step()
    float(logged)  # fault


def test_the_peer_of_a_rank_that_skips_is_not_left_waiting(tmp_path):
    (tmp_path / "test_skip.py").write_text(SKIPS_ON_ONE_RANK)
    command = [sys.executable, "-m", "pytest", "--rankwise-device=virtual"]
    done = subprocess.run(command, cwd=tmp_path, env=outside_environment(), capture_output=True, text=True)
    assert (done.returncode, "1 skipped" in done.stdout) == (0, True), done.stdout


def test_a_communicator_of_an_earlier_test_need_not_be_made_again(tmp_path):
    (tmp_path / "test_reused.py").write_text(ON_REUSED_RANKS)
    command = [sys.executable, "-m", "pytest", "--rankwise-device=virtual"]
    done = subprocess.run(command, cwd=tmp_path, env=outside_environment(), capture_output=True, text=True)
    assert (done.returncode, "2 passed" in done.stdout) == (0, True), done.stdout
