"""torch's own parallel training runs on the device with no finding, and gives what one CPU process gives."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from tests.virtual.helpers import on_virtual, passes_on

DEVICE = "virtual"


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8))


def batch(seed):
    return torch.randn(4, 8, generator=torch.Generator().manual_seed(seed))


def own_batch():
    return batch(dist.get_rank()).to(DEVICE)


def train(model, inputs, **options):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, **options)
    for _ in range(3):
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()
    return model(batch(9).to(inputs.device)).detach().float().cpu()


def on_one_cpu():
    return train(make_model(), torch.cat([batch(rank) for rank in range(dist.get_world_size())]))


def sharded(**options):
    from torch.distributed.fsdp import fully_shard

    model = make_model()
    for module in (model[0], model[2], model):
        fully_shard(module, **options)
    return model


@pytest.mark.parametrize(
    "options", [{}, {"find_unused_parameters": True}, {"gradient_as_bucket_view": True, "static_graph": True}]
)
@passes_on(2)
def test_ddp(options):
    model = nn.parallel.DistributedDataParallel(make_model().to(DEVICE), [dist.get_rank()], **options)
    assert_close(train(model, own_batch(), fused=True), on_one_cpu())


@pytest.mark.parametrize("hook", ["allreduce_hook", "fp16_compress_hook", "powerSGD_hook"])
@passes_on(2)
def test_ddp_hooks_chain_futures(hook):
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

    model = nn.parallel.DistributedDataParallel(make_model().to(DEVICE))
    if hook == "powerSGD_hook":
        state = powerSGD_hook.PowerSGDState(None, 4, start_powerSGD_iter=2, min_compression_rate=1)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    else:
        model.register_comm_hook(None, getattr(default_hooks, hook))
    assert_close(train(model, own_batch()), on_one_cpu(), atol=0.05 if "power" in hook else 1e-3, rtol=0)


@pytest.mark.parametrize("affine", [True, False])
@passes_on(2)
def test_sync_batch_norm_equals_batch_norm_of_the_whole_batch(affine):
    torch.manual_seed(0)
    whole, target = torch.randn(5, 3, 4, 4, requires_grad=True), torch.randn(5, 3, 4, 4)
    plain, synced = nn.BatchNorm2d(3, affine=affine), nn.SyncBatchNorm(3, affine=affine).to(DEVICE)
    expected = plain(whole)
    (expected * target).sum().backward()

    rows = [slice(0, 2), slice(2, 5)][dist.get_rank()]
    part = whole.detach()[rows].to(DEVICE).requires_grad_()
    output = synced(part)
    (output * target[rows].to(DEVICE)).sum().backward()
    assert_close(output.cpu(), expected[rows])
    assert_close(part.grad.cpu(), whole.grad[rows])
    assert_close(synced.state_dict(), plain.state_dict(), check_device=False)
    for ours, theirs in zip(synced.parameters(), plain.parameters(), strict=True):
        dist.all_reduce(ours.grad)
        assert_close(ours.grad.cpu(), theirs.grad)


@pytest.mark.parametrize("offload", [False, True])
@passes_on(2)
def test_fsdp1(offload):
    from torch.distributed.fsdp import CPUOffload, FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    model = FullyShardedDataParallel(
        make_model(),
        device_id=dist.get_rank(),
        auto_wrap_policy=ModuleWrapPolicy([nn.Linear]),
        cpu_offload=CPUOffload(offload),
    )
    assert_close(train(model, own_batch()), on_one_cpu())


@pytest.mark.parametrize("variant", ["plain", "no reshard", "bfloat16", "offload", "pageable offload"])
@passes_on(2)
def test_fsdp2(variant):
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy

    options = {
        "no reshard": {"reshard_after_forward": False},
        "bfloat16": {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)},
        "offload": {"offload_policy": CPUOffloadPolicy()},
        "pageable offload": {"offload_policy": CPUOffloadPolicy(pin_memory=False)},
    }.get(variant, {})
    tolerance = 0.03 if variant == "bfloat16" else 1e-5
    assert_close(train(sharded(**options), own_batch()), on_one_cpu(), atol=tolerance, rtol=0)


@passes_on(4)
def test_hybrid_sharding():
    mesh = dist.init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("replicate", "shard"))
    assert_close(train(sharded(mesh=mesh), own_batch()), on_one_cpu())


@pytest.mark.parametrize("caller", ["foreach_all_gather", "foreach_reduce"])
def test_a_wait_stream_taken_out_of_fsdp2_is_caught(caller):
    def run(*world):
        import sys

        def wait_stream(stream, other):
            if sys._getframe(1).f_code.co_name != caller:
                torch.Stream.wait_stream(stream, other)

        with mock.patch.object(torch.virtual.Stream, "wait_stream", wait_stream):
            train(sharded(), own_batch())

    ran = on_virtual(run)
    assert "stream-race" in ran.codes, ran
    assert "model(inputs).square().mean().backward()" in ran.sources


@passes_on(2)
def test_dtensor():
    from torch.distributed.tensor import Shard, distribute_tensor, rand

    mesh, whole = dist.init_device_mesh(DEVICE, (2,)), batch(0)
    spread = distribute_tensor(whole, mesh, [Shard(1)])
    assert_close((spread @ spread.t()).full_tensor().cpu(), whole @ whole.t())
    assert_close(spread.redistribute(placements=[Shard(0)]).full_tensor().cpu(), whole)
    torch.manual_seed(0)
    first, second = rand(2, 8, device_mesh=mesh, placements=[Shard(0)]).full_tensor()
    assert not torch.equal(first, second)


@passes_on(2)
def test_tensor_parallel():
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = parallelize_module(make_model().to(DEVICE), dist.init_device_mesh(DEVICE, (2,)), plan)
    assert_close(train(model, batch(0).to(DEVICE)), train(make_model(), batch(0)))


@pytest.mark.parametrize("schedule", ["ScheduleGPipe", "Schedule1F1B"])
@passes_on(2)
def test_pipelining(schedule):
    from torch.distributed import pipelining

    rank, model, expected, inputs = dist.get_rank(), make_model().to(DEVICE), make_model(), batch(0)
    stage = pipelining.PipelineStage(model[2] if rank else model[:2], rank, 2, torch.device(DEVICE, rank))
    runner = getattr(pipelining, schedule)(stage, 2, loss_fn=nn.functional.mse_loss)
    for _ in range(2):
        model.zero_grad()
        runner.step(target=inputs.to(DEVICE)) if rank else runner.step(inputs.to(DEVICE))
    nn.functional.mse_loss(expected(inputs), inputs).backward()
    assert_close(model[2 * rank].weight.grad.cpu(), expected[2 * rank].weight.grad)


@pytest.mark.parametrize("asynchronously", [False, True])
@passes_on(2)
def test_distributed_checkpoint(asynchronously, tmp_path):
    import torch.distributed.checkpoint as dcp

    trained, fresh = sharded(), sharded()
    expected = train(trained, own_batch())
    if asynchronously:
        dcp.async_save(trained.state_dict(), checkpoint_id=tmp_path).result()
    else:
        dcp.save(trained.state_dict(), checkpoint_id=tmp_path)
    dcp.load(fresh.state_dict(), checkpoint_id=tmp_path)
    assert torch.equal(fresh(batch(9).to(DEVICE)).cpu(), expected)


@pytest.mark.parametrize("reentrant", [False, True])
@passes_on(1)
def test_activation_checkpointing_replays_dropout(reentrant):
    from torch.utils.checkpoint import checkpoint

    model = nn.Sequential(make_model(), nn.Dropout(0.5), nn.Linear(8, 8)).to(DEVICE)
    gradients = []
    for forward in (model, lambda inputs: checkpoint(model, inputs, use_reentrant=reentrant)):
        torch.manual_seed(1)
        inputs = own_batch().requires_grad_()
        forward(inputs).square().sum().backward()
        gradients.append(inputs.grad)
    assert torch.equal(*gradients)


@passes_on(1)
def test_grad_scaler_skips_the_step_that_overflows():
    weights = []
    for device in ("cpu", DEVICE):
        model, scaler = make_model().to(device), torch.amp.GradScaler(device, init_scale=256)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for factor in (1, float("inf"), 1):
            optimizer.zero_grad()
            with torch.autocast(device, torch.float16):
                loss = model(batch(0).to(device)).float().square().mean() * factor
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 128
        weights.append(model[0].weight.cpu())
    assert torch.equal(*weights)


@pytest.mark.parametrize("workers", [0, 1])
@passes_on(1)
def test_pinned_data_loader(workers):
    total = torch.zeros((), device=DEVICE)
    for items in torch.utils.data.DataLoader(torch.arange(12.0), 4, pin_memory=True, num_workers=workers):
        assert items.is_pinned()
        total += items.to(DEVICE, non_blocking=True).sum()
    assert total.item() == 66


@pytest.mark.parametrize("wrap", [False, True])
@passes_on(2)
def test_compile_with_aot_eager(wrap):
    model = make_model().to(DEVICE)
    model = nn.parallel.DistributedDataParallel(model) if wrap else model
    compiled = torch.compile(model, backend="aot_eager", fullgraph=not wrap)
    inputs = own_batch() if wrap else torch.cat([batch(0), batch(1)]).to(DEVICE)
    assert_close(train(compiled, inputs), on_one_cpu())


@pytest.mark.parametrize("name", ["LSTM", "GRU", "RNN", "Transformer"])
@pytest.mark.parametrize("training", [True, False])
@passes_on(1)
def test_layers_that_take_another_path_on_an_accelerator(name, training):
    results = []
    for device in ("cpu", DEVICE):
        torch.manual_seed(0)
        inputs = torch.randn(2, 5, 8).to(device).requires_grad_(training)
        if name == "Transformer":
            layer = nn.Transformer(8, 2, 1, 1, 16, dropout=0, batch_first=True).to(device).train(training)
            padding = (torch.arange(5) >= torch.tensor([[3], [5]])).to(device)
            arguments = {"tgt": inputs, "src_key_padding_mask": padding, "memory_key_padding_mask": padding}
        else:
            layer, arguments = getattr(nn, name)(8, 4, 2).to(device), {}
        with contextlib.nullcontext() if training else torch.inference_mode():
            output = layer(inputs, **arguments)[0]
        results.append((output, torch.autograd.grad(output.sin().sum(), inputs) if training else ()))
    assert_close(*results, check_device=False)
