"""Calls that can never finish, and slow ones that look the same."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests.sanitize.programs import BOTH, correct, faulty
from tests.support import is_running, run_on_ranks, run_script

LONGER_THAN_A_PROOF = 1.5


@faulty(
    "deadlock", ranks=3, devices=BOTH, says="rank 0 waits for rank 2, which waits for rank 1, which waits"
)
def test_a_ring_in_which_all_receive_first(world, fixed):
    tensor = torch.ones(2, device=world.device)
    if fixed and world.rank == 0:
        dist.send(tensor, 1)
    dist.recv(tensor, (world.rank - 1) % 3)  # fault
    if not (fixed and world.rank == 0):
        dist.send(tensor, (world.rank + 1) % 3)


@faulty("deadlock", says="with tag 7")
def test_tags_differ(world, fixed):
    if world.rank == 0:
        dist.send(torch.ones(2), 1, tag=7)  # fault
    else:
        dist.recv(torch.empty(2), 0, tag=7 if fixed else 0)


@faulty("deadlock", says="blocked here")
def test_a_wait_before_the_matching_receive_is_posted(world, fixed):
    sending = dist.isend(torch.ones(2), 1 - world.rank)
    if not fixed:
        sending.wait()  # fault
    dist.recv(torch.empty(2), 1 - world.rank)
    if fixed:
        sending.wait()


@faulty("deadlock", ranks=3, says="any of ranks 1, 2")
def test_a_server_that_expects_one_request_too_many(world, fixed):
    if world.rank == 0:
        for _ in range(2 if fixed else 3):
            dist.recv(torch.empty(1))  # fault
    else:
        dist.send(torch.ones(1), 0)
    dist.barrier()


@faulty("deadlock", devices=("virtual",), says="different backends")
def test_one_rank_leaves_its_tensor_on_the_host(world, fixed):
    loss = torch.ones(1, device=world.device if fixed or world.rank else "cpu")
    dist.all_reduce(loss)  # fault


@faulty("deadlock")
def test_idle_threads_do_not_prevent_a_proof(world, fixed):
    group = dist.new_group()
    with ThreadPoolExecutor(2) as pool:
        pool.submit(time.sleep, 0).result()
        pool.submit(lambda: dist.barrier(group if fixed or world.rank else None)).result()  # fault


@faulty("deadlock")
def test_futures_waited_for_in_a_cycle(world, fixed):
    groups = [dist.new_group(), dist.new_group()]
    for group in groups if fixed or world.rank else groups[::-1]:
        dist.barrier(group, async_op=True).get_future().then(lambda _: None).wait()  # fault


@faulty("deadlock", says="a second wait()")
def test_a_transfer_that_is_waited_for_twice(world, fixed):
    work = (dist.isend if world.rank else dist.irecv)(torch.ones(1), 1 - world.rank)
    for _ in range(1 if fixed else 2):
        work.wait()  # fault


@faulty("missing-rank", ranks=3, devices=BOTH, says="rank 2 finished without joining")
def test_an_early_return(world, fixed):
    if world.rank == 2 and not fixed:
        return
    dist.all_reduce(torch.ones(2, device=world.device))  # fault


@faulty("missing-rank")
def test_a_message_that_nobody_receives(world, fixed):
    for step in range(2):
        if world.rank == 0:
            dist.send(torch.ones(2), 1)  # fault
        elif fixed or step == 0:
            dist.recv(torch.empty(2), 0)


@faulty("missing-rank")
def test_a_wait_that_cannot_be_seen(world, fixed):
    if fixed or world.rank == 0:
        work = dist.all_reduce(torch.ones(2), async_op=True)  # fault
        while not work.is_completed():
            time.sleep(0.01)


def test_a_rank_that_destroys_its_group_and_goes_on_is_missing():
    ran = run_script("""
        import time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        if dist.get_rank() == 0:
            dist.all_reduce(torch.ones(1))
        dist.destroy_process_group()
        time.sleep(100)
    """)
    assert ran.codes == ["missing-rank"], ran


def test_a_rank_that_fails_is_not_called_missing():
    ran = run_script("""
        import time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        try:
            assert dist.get_rank() == 0
            dist.all_reduce(torch.ones(1))
        finally:
            dist.destroy_process_group()
            time.sleep(0.6)
    """)
    assert (ran.codes, ran.findings[0].ranks) == (["rank-failed"], (1,)), ran


def test_groups_made_again_start_afresh():
    ran = run_script("""
        import os, torch, torch.distributed as dist
        rank = int(os.environ["RANK"])
        if rank == 0:
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            dist.barrier()
            dist.destroy_process_group()
        for turn, number in enumerate([rank, rank, 1 - rank]):
            path = f"{os.path.dirname(__file__)}/store{turn}"
            dist.init_process_group("gloo", init_method=f"file://{path}", rank=number, world_size=2)
            (dist.send if number else dist.recv)(torch.ones(1 + turn), 1 - number)
            dist.barrier()
            dist.destroy_process_group()
    """)
    assert ran.codes == [], ran


@correct(ranks=3)
def test_a_chain_that_ends_at_a_slow_rank(world):
    if world.rank == 0:
        time.sleep(LONGER_THAN_A_PROOF)
    else:
        dist.recv(torch.empty(1), world.rank - 1)
    if world.rank < 2:
        dist.send(torch.ones(1), world.rank + 1)


@correct()
def test_a_slow_thread_that_will_send(world):
    def send_later():
        time.sleep(LONGER_THAN_A_PROOF)
        dist.send(torch.ones(1), 1 - world.rank)

    sender = threading.Thread(target=send_later)
    sender.start()
    dist.recv(torch.empty(1), 1 - world.rank)
    sender.join()


@correct()
def test_slow_work_with_calls_pending_in_opposite_orders(world):
    groups = [dist.new_group(), dist.new_group()]
    first = dist.all_reduce(torch.ones(1), group=groups[world.rank], async_op=True)
    time.sleep(LONGER_THAN_A_PROOF)
    dist.all_reduce(torch.ones(1), group=groups[1 - world.rank])
    first.wait()


@correct()
def test_a_time_out_that_the_program_expects(world):
    if world.rank == 0:
        with pytest.raises(RuntimeError):
            dist.monitored_barrier(timeout=timedelta(seconds=LONGER_THAN_A_PROOF))


def test_the_timeline_marks_the_cycle():
    def program(world):
        dist.barrier()
        dist.send(torch.ones(1), 1 - world.rank)

    (timeline,) = run_on_ranks(program).result.attachments
    shown = [(c.rank, c.op, c.at_fault, c.waits_for, c.end is None) for c in timeline.calls]
    assert shown == [
        (0, "barrier", False, (), False),
        (0, "send", True, (1,), True),
        (1, "barrier", False, (), False),
        (1, "send", True, (0,), True),
    ]


@faulty("deadlock", devices=("virtual",), says="queued behind")
def test_two_threads_queue_groups_on_one_stream_in_different_orders(world, fixed):
    groups, tensors = [dist.new_group(), dist.new_group()], torch.ones(2, 1, device=world.device)
    for group in groups:
        dist.barrier(group)

    def reduce(index):
        torch.accelerator.set_device_index(world.device)
        time.sleep(0.5 * (index if fixed else index ^ world.rank))
        dist.all_reduce(tensors[index], group=groups[index])  # fault

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(reduce, range(2)))


def test_with_no_sanitizer_a_finished_rank_leaves_only_once_its_peer_waits_in_vain():
    def program(world):
        pids = [None, None]
        dist.all_gather_object(pids, os.getpid())
        if world.rank == 1:
            time.sleep(2)
            print(f"still there: {is_running(pids[0])}", flush=True)
            dist.barrier()

    ran = run_on_ranks(program, sanitize=False)
    assert ran.codes == ["missing-rank"], ran
    assert "still there: True" in ran.stdout
