"""The host goes on while its device waits for a peer, and the numbers are right all the same.

Rank 1 answers only after rank 0 has passed a barrier on gloo, so a host that blocked would hang.
"""

import contextlib
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests.support import run_script
from tests.virtual.helpers import on_virtual, passes_on

DEVICE = "virtual"


@contextlib.contextmanager
def rank_0_ahead():
    on_host = dist.new_group(backend="gloo")
    dist.barrier()
    dist.barrier(on_host)  # An old torch keeps the last barrier's tensor, which should not be the device's.
    if dist.get_rank() == 1:
        dist.barrier(on_host)
    yield
    if dist.get_rank() == 0:
        dist.barrier(on_host)


@passes_on(2)
def test_operators_wait_in_the_queue_and_give_the_same_numbers():
    torch.manual_seed(0)
    weight, positions = torch.randn(4, 4, device=DEVICE), torch.arange(2, device=DEVICE)
    pinned = torch.ones(4).pin_memory()
    with rank_0_ahead():
        total = torch.full((4, 4), 1.0 + dist.get_rank(), device=DEVICE)
        dist.all_reduce(total)
        dist.all_reduce(positions, async_op=True).wait()
        hidden = torch.nn.functional.dropout(total @ weight, 0.5) * torch.tensor(2.0)
        weight.zero_()
        total[0].copy_(pinned, non_blocking=True)
        values, order = hidden.index_select(0, positions).sort()
        torch._foreach_add_([values, total], 1)
        del hidden
        dist.all_reduce(values)
        copies = [result.to("cpu", non_blocking=True) for result in (values, order, total, weight)]
    torch.accelerator.synchronize()
    both = [None, None]
    dist.all_gather_object(both, [copy.tolist() for copy in copies])
    assert both[0] == both[1]
    assert copies[2][:2, 0].tolist() == [2, 4]
    assert copies[0].abs().sum() > 0


@passes_on(2)
def test_running_statistics_are_read_only_after_a_batch_norm_that_was_put_off():
    norm, batch = torch.nn.BatchNorm1d(1).to(DEVICE), torch.ones(3, 1, device=DEVICE)
    with rank_0_ahead():
        dist.all_reduce(batch)
        norm(batch)
        mean = norm.running_mean.clone()
    assert mean.item() == pytest.approx(0.2)


@passes_on(2)
def test_a_fork_does_not_wait_for_its_parents_queue():
    total = torch.ones(1, device=DEVICE)
    with rank_0_ahead():
        dist.all_reduce(total)
        if os.fork() == 0:
            with contextlib.suppress(BaseException):
                with pytest.raises(RuntimeError, match="forked subprocess"):
                    total.item()
                os._exit(0)
            os._exit(1)
        assert os.wait()[1] == 0


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_training_runs_ahead_to_the_same_weights_in_the_same_memory(wrapper):
    def program(world, is_ahead):
        from torch.distributed.fsdp import fully_shard

        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.GELU(), torch.nn.Linear(64, 2)).to(
            DEVICE
        )
        if wrapper == "ddp":
            model = torch.nn.parallel.DistributedDataParallel(model)
        else:
            for module in (model[0], model[2], model):
                fully_shard(module)
        optimizer = torch.optim.AdamW(model.parameters())
        batch = torch.full((4, 8), 1.0 + world.rank, device=DEVICE)

        def train():
            for _ in range(2):
                model(batch).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()

        train()
        with rank_0_ahead() if is_ahead else contextlib.nullcontext():
            train()
        return model(batch).tolist(), torch.accelerator.max_memory_allocated()

    in_step, ahead = on_virtual(program, False), on_virtual(program, True)
    assert (in_step.codes, ahead.codes) == ([], []), ahead
    assert ahead.values == in_step.values


def test_an_operator_that_fails_in_the_queue_fails_the_next_wait():
    def program(world):
        table, position = torch.ones(2, device=DEVICE), torch.tensor([1], device=DEVICE)
        with rank_0_ahead():
            dist.all_reduce(position)
            chosen = table.index_select(0, position) if world.rank == 0 else table
        chosen.tolist()

    ran = on_virtual(program)
    assert (ran.codes, ran.findings[0].ranks) == (["rank-failed"], (0,)), ran
    assert "out of range" in ran.findings[0].message


@passes_on(2)
def test_a_call_is_complete_only_when_its_peer_has_come():
    total = torch.ones(2, device=DEVICE)
    with rank_0_ahead():
        assert dist.group.WORLD.allreduce([total], blocking_options()) is None
        work = dist.all_reduce(total, async_op=True)
        work.wait()
        assert dist.get_rank() == 1 or not (work.is_completed() or torch.accelerator.current_stream().query())
    assert total.tolist() == [4, 4]


def blocking_options():
    options = dist.AllreduceOptions()
    options.asyncOp = False
    return options


@passes_on(2)
def test_a_wait_with_a_time_out_blocks_the_host():
    with rank_0_ahead():
        if dist.get_rank() == 0:
            work = dist.all_reduce(torch.ones(2, device=DEVICE), async_op=True)
            with pytest.raises(dist.DistBackendError, match="caught collective operation timeout"):
                work.wait(timedelta(seconds=0.1))


def test_a_script_that_ends_with_a_call_queued_still_serves_a_slow_peer():
    ran = run_script(
        """
        import os, time, torch, torch.distributed as dist
        rank = int(os.environ["RANK"])
        torch.accelerator.set_device_index(rank)
        dist.init_process_group("vccl", device_id=rank)
        total = torch.ones(1, device="virtual")
        time.sleep(2 * rank)
        dist.all_reduce(total)
        assert rank == 0 or total.item() == 2
        """,
        device="virtual",
    )
    assert ran.codes == [], ran


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        ("dist.all_reduce(position); rank or torch.ones(2, device='virtual')[position]", "rank-failed"),
        ("rank or dist.all_reduce(position)", "missing-rank"),
        ("rank or dist.all_reduce(position); dist.destroy_process_group()", "missing-rank"),
    ],
    ids=["an operator", "a call", "a call in a group that is destroyed"],
)
def test_a_script_fails_with_an_error_in_the_queue_that_nothing_waited_for(ending, code):
    ran = run_script(
        f"""
        import os, time, torch, torch.distributed as dist, rankwise
        rank = int(os.environ["RANK"])
        torch.accelerator.set_device_index(rank)
        dist.init_process_group("vccl", device_id=rank)
        position = torch.tensor([1], device="virtual")
        time.sleep(rank)
        with rankwise.ignore("missing-rank"):
            {ending}
        """,
        device="virtual",
    )
    assert ran.codes == [code], ran
