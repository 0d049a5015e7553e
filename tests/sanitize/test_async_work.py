"""Buffers and handles of asynchronous calls, and threads that share a group."""

import gc
import io
import threading
import time
import weakref

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.flop_counter import FlopCounterMode

from tests.sanitize.programs import BOTH, correct, faulty


@faulty("buffer-race", devices=BOTH, says="read while all_reduce may still be writing")
def test_a_result_is_read_early(world, fixed):
    loss = torch.ones(4, device=world.device)
    work = dist.all_reduce(loss, async_op=True)
    if fixed:
        work.wait()
    mean = loss / 2  # fault
    work.wait()
    return mean


@faulty("buffer-race", devices=BOTH, says="read by tolist")
def test_a_read_that_runs_no_operator(world, fixed):
    counts = torch.ones(4, device=world.device)
    work = dist.all_reduce(counts, async_op=True)
    if fixed:
        work.wait()
    counts[:2].tolist()  # fault
    work.wait()


@faulty("buffer-race", devices=BOTH, says="read by pickling")
def test_a_result_is_saved_early(world, fixed):
    counts = torch.ones(4, device=world.device)
    work = dist.all_reduce(counts, async_op=True)
    if fixed:
        work.wait()
    torch.save({"counts": counts}, io.BytesIO())  # fault
    work.wait()


@faulty("buffer-race", says="found changed here")
def test_a_send_buffer_is_refilled_through_numpy(world, fixed):
    array, plain = np.ones(4), torch.ones(4)
    if world.rank == 1:
        dist.recv(plain, 0)
        dist.recv(torch.from_numpy(array), 0)
        return
    work = dist.isend(plain, 1)
    assert plain.numpy().sum() == 4
    work.wait()
    work = dist.isend(torch.from_numpy(array), 1)  # fault
    if not fixed:
        array[3] = 0
    work.wait()


@faulty("buffer-race")
def test_a_future_is_not_waited_for(world, fixed):
    total, gate = torch.ones(4), dist.new_group()
    if world.rank == 1:
        dist.barrier(gate)
    future = dist.all_reduce(total, async_op=True).get_future()
    if world.rank == 0:
        if not fixed:
            total.sum()  # fault
        dist.barrier(gate)
    future.wait()
    assert total.sum() == 8


@faulty("buffer-race", says="written while isend may still be reading")
def test_a_send_buffer_is_refilled(world, fixed):
    buffer, works = torch.empty(4), []
    for step in range(2):
        if world.rank == 0:
            buffer = torch.empty(4) if fixed else buffer
            buffer.data.fill_(step)  # fault
            works.append(dist.isend(buffer, 1))
        else:
            dist.recv(buffer, 0)
    for work in works:
        work.wait()


@faulty("buffer-race", says="written by batch_isend_irecv")
def test_two_receives_into_one_buffer(world, fixed):
    buffers = [torch.empty(2), torch.empty(2)] if fixed or world.rank else [torch.empty(2)] * 2
    transfer = dist.isend if world.rank else dist.irecv
    for work in dist.batch_isend_irecv([dist.P2POp(transfer, b, 1 - world.rank) for b in buffers]):  # fault
        work.wait()


@faulty("buffer-race", devices=BOTH)
def test_a_step_before_the_gradient_hooks_are_waited_for(world, fixed):
    torch.manual_seed(0)
    model, works = nn.Linear(2, 2).to(world.device), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(
            lambda p: works.append(dist.all_reduce(p.grad, async_op=True))
        )
    model(torch.ones(2, device=world.device)).sum().backward()
    for work in works if fixed else ():
        work.wait()
    optimizer.step()  # fault


@faulty("buffer-race", says="found changed here")
def test_another_thread_writes_to_a_send_buffer(world, fixed):
    buffer = torch.ones(4)
    work = (dist.irecv if world.rank else dist.isend)(buffer, 1 - world.rank)  # fault
    if world.rank == 0:
        writer = threading.Thread(target=buffer.sum if fixed else buffer.zero_)
        writer.start()
        writer.join()
    work.wait()


@faulty("buffer-race")
def test_in_inference_mode(world, fixed):
    with torch.inference_mode():
        logits = torch.ones(4)
        work = dist.all_reduce(logits, async_op=True)
        if fixed:
            work.wait()
        logits.softmax(0)  # fault
        work.wait()
    return logits + 1


@faulty("unwaited-work", devices=BOTH, says="never waited for")
def test_a_handle_is_forgotten(world, fixed):
    work = dist.all_reduce(torch.ones(2, device=world.device), async_op=True)  # fault
    if fixed:
        work.wait()


@faulty("unwaited-work", says="dropped")
def test_a_send_is_fired_and_forgotten(world, fixed):
    tensor = torch.ones(2, device=world.device)
    if world.rank == 1:
        dist.recv(tensor, 0)
    elif fixed:
        dist.isend(tensor, 1).wait()
    else:
        dist.isend(tensor, 1)  # fault
    dist.barrier()


@faulty("thread-race", devices=BOTH, says="in thread")
def test_a_logging_thread_shares_the_training_group(world, fixed):
    group = dist.new_group() if fixed else None

    def log():
        if world.device.type != "cpu":
            torch.accelerator.set_stream(torch.Stream(world.device))
        time.sleep(0.3 * world.rank)
        dist.all_reduce(torch.ones(1, device=world.device), group=group)  # fault

    logger = threading.Thread(target=log)
    logger.start()
    time.sleep(0.3 * (1 - world.rank))
    dist.all_reduce(torch.ones(1, device=world.device))  # fault
    logger.join()


@correct()
def test_threads_that_take_turns(world):
    for turn in range(2):
        worker = threading.Thread(target=dist.all_reduce, args=[torch.ones(1)])
        if world.rank == 0 or turn:
            worker.start()
            worker.join()
        else:
            worker.run()
        dist.barrier()
    work = dist.all_reduce(torch.ones(1), async_op=True)
    waiter = threading.Thread(target=work.wait)
    waiter.start()
    dist.all_reduce(torch.ones(2))
    waiter.join()


@correct(devices=BOTH)
def test_what_may_be_done_while_work_is_pending(world):
    table = torch.ones(4, 4, device=world.device)
    work = dist.all_reduce(table[0], async_op=True)
    table[1:].mul_(2)
    table[1:, 2].sum()
    if world.device.type == "cpu":
        table[torch.tensor([2, 3])] = 0
    torch.zeros_like(table).add_(table.view(-1)[4:8].detach().t())
    table.new_ones(2).type_as(table).expand_as(table[:, :2])
    work.wait()
    work = dist.broadcast(table, 0, async_op=True)
    if world.rank == 0:
        table.sum().item()
    work.wait()


@correct(devices=BOTH)
def test_other_ways_to_know_that_work_is_over(world):
    tensor = torch.ones(2, device=world.device)
    work = dist.all_reduce(tensor, async_op=True)
    while not work.is_completed():
        time.sleep(0.001)
    dist.all_reduce(tensor, async_op=True).get_future().then(lambda done: done.value()[0].add_(0)).wait()
    dist.all_reduce(tensor, async_op=True)
    if world.device.type == "cpu":
        dist.barrier()
    else:
        torch.accelerator.synchronize()
    assert tensor.tolist() == [8, 8]


@correct()
def test_the_watch_leaves_no_trace(world):
    tensor = torch.ones(2, 2)
    with FlopCounterMode(display=False) as counter:
        work = dist.all_reduce(tensor, async_op=True)
        torch.ones(2, 2) @ torch.ones(2, 2)
    assert counter.get_total_flops() == 16
    with torch.inference_mode():
        work.wait()
    dist.all_reduce(tensor.clone(), async_op=True).wait()
    assert _get_current_dispatch_mode_stack() == []
    assert "tolist" not in vars(torch.Tensor)

    gc.disable()
    metrics = {"loss": torch.ones(1)}
    for name in metrics:
        dist.all_reduce(metrics[name], async_op=True).wait()
    dist.barrier()
    local = torch.ones(1)
    for name in metrics:
        dist.all_reduce(metrics[name])
    freed = weakref.ref(local)
    del local
    assert freed() is None


@faulty("buffer-race", devices=("virtual",))
def test_a_coalesced_batch_has_one_handle(world, fixed):
    from torch.distributed.distributed_c10d import _coalescing_manager

    mine, theirs = torch.ones(2, device=world.device), torch.empty(2, device=world.device)
    with _coalescing_manager(device=world.device, async_ops=True) as batch:
        dist.isend(mine, 1 - world.rank)
        dist.irecv(theirs, 1 - world.rank)
    if fixed:
        batch.wait()
    theirs.sum()  # fault
    batch.wait()
