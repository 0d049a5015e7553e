"""Calls that DDP, FSDP, DTensor, pipelining, DCP and compiled code make for the program."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests.sanitize.programs import BOTH, correct, faulty
from tests.support import run_on_ranks, run_script, wait_until


@faulty("missing-rank", devices=BOTH)
def test_ddp_with_uneven_batches(world, fixed):
    model = DistributedDataParallel(nn.Linear(2, 2).to(world.device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with model.join(enable=fixed):
        for _ in range(3 + world.rank):
            model(torch.rand(2, device=world.device)).sum().backward()  # fault
            optimizer.step()


@faulty("deadlock", devices=BOTH, says="on the default group waits for rank 1")
def test_ddp_waits_in_backward_while_its_peer_waits_elsewhere(world, fixed):
    model, other = DistributedDataParallel(nn.Linear(2, 2).to(world.device)), dist.new_group()
    loss = model(torch.rand(2, device=world.device)).sum()
    if fixed or world.rank == 0:
        loss.backward()  # fault
    dist.barrier(other)


@faulty("deadlock", says="broadcast (DDP)")
def test_ddp_waits_in_forward_while_its_peer_waits_elsewhere(world, fixed):
    model, other = DistributedDataParallel(nn.BatchNorm1d(2)), dist.new_group()
    if fixed or world.rank == 0:
        model(torch.rand(3, 2))  # fault
    dist.barrier(other)


@faulty("deadlock", devices=BOTH, says="(DTensor)")
def test_a_functional_wait_in_a_cycle(world, fixed):
    from torch.distributed.tensor import DTensor, Shard

    mesh, other = world.mesh(2), dist.new_group()
    rows = DTensor.from_local(torch.ones(2, 2, device=world.device), mesh, [Shard(0)])
    if fixed or world.rank == 0:
        rows.full_tensor()  # fault
    dist.barrier(other)


@faulty("shape-mismatch", says="the ranks give DDP different models")
def test_ddp_on_different_models(world, fixed):
    DistributedDataParallel(nn.Linear(2, 2 if fixed else 2 + world.rank))  # fault


@faulty("buffer-race")
def test_dtensors_work_while_a_call_is_pending_and_their_reads_are_seen(world, fixed):
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh = world.mesh(2)
    busy, free = (distribute_tensor(torch.ones(4, 4), mesh, [Shard(0)]) for _ in range(2))
    work = dist.all_reduce(busy.to_local(), group=dist.new_group(), async_op=True)
    assert (torch.zeros_like(busy) + free @ free).full_tensor().sum() == 64
    (free if fixed else busy).sum()  # fault
    work.wait()


@faulty("order-mismatch", devices=BOTH, says="module 0 meets module 1")
def test_fsdp_modules_run_in_different_orders(world, fixed):
    from torch.distributed.fsdp import fully_shard

    class Experts(nn.Sequential):
        def forward(self, tokens):
            for expert in self if fixed or world.rank == 0 else reversed(self):
                tokens = expert(tokens)  # fault
            return tokens

    mesh, model = world.mesh(2), Experts(nn.Linear(2, 2), nn.Linear(2, 2)).to(world.device)
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    model(torch.ones(2, device=world.device)).sum().backward()


@faulty("replica-divergence", severity="warning", devices=BOTH, says="loader.position")
def test_per_rank_state_in_a_checkpoint(world, fixed):
    from torch.distributed import checkpoint

    state = {"weight": torch.ones(2, device=world.device), f"seed{world.rank}": world.rank}
    state["loader"] = {"position": 0 if fixed else world.rank}
    checkpoint.async_save(state, checkpoint_id=world.tmp_path / "saved").result()  # fault


@faulty("replica-divergence", severity="warning", says="Replicate()")
def test_tensor_parallel_ranks_get_different_batches(world, fixed):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    model = nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 2))
    parallelize_module(model, world.mesh(2), {"0": ColwiseParallel(), "1": RowwiseParallel()})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(torch.full((3, 2), 0.0 if fixed else float(world.rank))).sum().backward()  # fault
    optimizer.step()


@correct(ranks=4, devices=BOTH)
def test_hybrid_sharding_with_a_checkpoint(world):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 3)).to(world.device)
    mesh = world.mesh(replicate=2, shard=2)
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        model.unshard(async_op=True).wait()
        model(torch.full((2, 5), 1.0 + world.rank, device=world.device)).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    checkpoint.save(state, checkpoint_id=world.tmp_path / "saved")
    checkpoint.load(state, checkpoint_id=world.tmp_path / "saved")


@correct(devices=BOTH)
def test_pipeline_schedules(world):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

    for kind in (ScheduleGPipe, Schedule1F1B):
        stage = PipelineStage(nn.Linear(4, 4).to(world.device), world.rank, 2, world.device)
        schedule = kind(stage, n_microbatches=4, loss_fn=nn.functional.mse_loss)
        batch = torch.rand(8, 4, device=world.device)
        schedule.step(batch) if world.rank == 0 else schedule.step(target=batch)


@correct()
def test_ddp_with_its_options(world):
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
    from torch.distributed.optim import ZeroRedundancyOptimizer

    low_rank = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.5)
    for options, hook in [
        ({"find_unused_parameters": True}, None),
        ({"static_graph": True, "gradient_as_bucket_view": True}, None),
        ({}, (None, default_hooks.fp16_compress_hook)),
        ({}, (low_rank, powerSGD_hook.powerSGD_hook)),
    ]:
        model = DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), **options)
        if hook:
            model.register_comm_hook(*hook)
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
        for _ in range(4):
            optimizer.zero_grad()
            model(torch.rand(3, 4)).square().mean().backward()
            optimizer.step()
        optimizer.consolidate_state_dict()


@faulty("shape-mismatch")
def test_compiled_code_compiles_whole_and_is_seen(world, fixed):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def total(tensor):
        doubled = tensor * 2
        dist.all_reduce(doubled)
        return doubled + 1

    @torch.compile(backend="eager")
    def broken_up(tensor):
        dist.all_reduce(tensor, async_op=True).wait()
        return tensor + 1

    pending = dist.all_reduce(broken_up(torch.ones(2)), async_op=True)
    result = total(torch.ones(3 if fixed else 3 + world.rank))  # fault
    pending.wait()
    assert result.tolist() == [5] * 3


@correct()
def test_parameters_can_still_be_swapped(world):
    torch.manual_seed(0)
    torch.__future__.set_swap_module_params_on_conversion(True)
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(torch.ones(2)).sum().backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
    optimizer.step()
    # gloo's thread lets go of a tensor a moment after the call has returned.
    wait_until(lambda: all(parameter.grad._use_count() <= 2 for parameter in model.parameters()))
    assert model.double().weight.dtype == torch.float64


def test_replicated_parameters_may_outlive_their_group():
    ran = run_script("""
        import torch, torch.distributed as dist
        from torch.distributed.tensor import distribute_module, init_device_mesh
        model = distribute_module(torch.nn.Linear(2, 2), init_device_mesh("cpu", (2,)))
        used, unused = (torch.optim.SGD(model.parameters()) for _ in range(2))
        used.step()
        dist.barrier()
        dist.destroy_process_group()
        unused.step()
    """)
    assert ran.codes == [], ran


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "is_bound"), [(2, False), (3, False), (2, True)])
def test_every_pipeline_schedule_runs_on_queues(ranks, is_bound):
    def program(world):
        from torch.distributed import pipelining

        torch.accelerator.set_device_index(world.rank)
        dist.init_process_group("vccl", device_id=world.rank if is_bound else None)
        looped, v_shaped = [world.rank, world.rank + ranks], [world.rank, 2 * ranks - 1 - world.rank]
        for kind, indices in [
            (pipelining.ScheduleGPipe, [world.rank]),
            (pipelining.Schedule1F1B, [world.rank]),
            (pipelining.ScheduleLoopedBFS, looped),
            (pipelining.ScheduleInterleaved1F1B, looped),
            (pipelining.ScheduleInterleavedZeroBubble, looped),
            (pipelining.ScheduleZBVZeroBubble, v_shaped),
            (pipelining.ScheduleDualPipeV, v_shaped),
        ]:
            print(kind.__name__)
            count = ranks * len(indices)
            layers = {index: nn.Linear(4, 4).to(world.device) for index in indices}
            stages = [
                pipelining.PipelineStage(layers[index], index, count, world.device) for index in indices
            ]
            schedule = kind(
                stages if len(stages) > 1 else stages[0], 2 * ranks, loss_fn=nn.functional.mse_loss
            )
            batch = torch.rand(4 * ranks, 4, device=world.device)
            inputs = [batch] if 0 in indices else []
            schedule.step(*inputs, target=batch if count - 1 in indices else None)
            assert all(layer.weight.grad.abs().sum() > 0 for layer in layers.values())

    ran = run_on_ranks(program, ranks=ranks, device="virtual", init=False, timeout=280)
    assert ran.codes == [], ran
