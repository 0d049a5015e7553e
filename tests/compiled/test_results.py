"""Inductor's code gives the results of eager code."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import rankwise.virtual
from tests.compiled.gpt import GPT
from tests.support import run_on_ranks

pytestmark = pytest.mark.slow


def replicated(world, model, compiles):
    model = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)  # So that the graph is split.
    return torch.compile(model) if compiles else model


def sharded(world, model, compiles):
    mesh = world.mesh()
    for block in model.blocks:
        if compiles:
            block.compile(dynamic=True, fullgraph=True)
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def split(world, model, compiles):
    for block in model.blocks:
        parallelize_module(block, world.mesh(), {"up": ColwiseParallel(), "down": RowwiseParallel()})
        if compiles:
            block.compile(fullgraph=True)
    return model


def train(world, wrap, lengths):
    torch.manual_seed(0)
    base = GPT(width=128).to(world.device)
    torch.manual_seed(0 if wrap is split else world.rank)
    batches = [torch.randint(64, (3, length)).to(world.device) for length in lengths]
    results = []
    for compiles in (False, True):
        model = wrap(world, copy.deepcopy(base), compiles)
        losses = []
        for tokens in batches:
            losses.append(model(tokens))
            losses[-1].backward()
        gradients = [each.grad for each in model.parameters()]
        results.append(
            [losses, [each.to_local() if isinstance(each, DTensor) else each for each in gradients]]
        )
    torch.testing.assert_close(*results)
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


@pytest.mark.parametrize(
    ("device", "wrap", "lengths"),
    [("virtual-cuda", replicated, [17, 17]), ("virtual", sharded, [17, 12]), ("virtual-xpu", split, [17])],
)
def test_a_gpt_trains_as_in_eager_code(device, wrap, lengths):
    ran = run_on_ranks(lambda world: train(world, wrap, lengths), device=device, timeout=600)
    assert not ran.findings, ran
    assert min(ran.values) >= 1


def passes(program, ranks=1):
    ran = run_on_ranks(program, ranks=ranks, device="virtual", timeout=600)
    assert not ran.findings, ran
    assert ran.values == ["ended"] * ranks
    return ran


def test_functional_collectives():
    def program(world):
        def exchange(values):
            whole = functional.all_gather_tensor(values.sin(), 0, dist.group.WORLD)
            part = functional.reduce_scatter_tensor(whole * 2, "sum", 0, dist.group.WORLD)
            return functional.all_reduce(part.cos(), "avg", dist.group.WORLD) + 1

        values = torch.arange(8.0, device=world.device) + world.rank
        torch.testing.assert_close(torch.compile(exchange, fullgraph=True)(values), exchange(values))
        return "ended"

    passes(program, ranks=2)


def test_operators_that_inductor_lowers_by_the_kind_of_device():
    def program(world):
        def assorted(matrix, indices, scale):
            total = torch.zeros_like(matrix).index_add(0, indices, matrix[:3])
            image = torch.conv2d(matrix[None, None], matrix[None, None, :2, :2]).relu()
            return (
                *(matrix.t().argmax(), matrix.flip(0).cumsum(1), matrix.var(0), matrix.sort().values),
                *(torch.addcmul(matrix, matrix, matrix, value=3), torch.addcdiv(matrix, matrix, matrix + 9)),
                *(total, torch.max_pool2d(image, 2), matrix.bfloat16() * scale, matrix.cpu() + 1),
                torch.cond(matrix.sum() > 0, torch.sin, torch.cos, (matrix,)),
            )

        torch.manual_seed(0)
        given = (
            torch.randn(5, 7).to(world.device),
            torch.tensor([4, 0, 4], device=world.device),
            torch.tensor(2.0),
        )
        compiled = torch.compile(assorted, fullgraph=True)
        torch.testing.assert_close(compiled(*given), assorted(*given))
        return "ended"

    passes(program)


def test_convolutions_keep_channels_last_and_other_layouts_are_mended():
    def program(world):
        rankwise.virtual.install(fuse=False)
        for dtype, layout, rank in (
            (torch.float32, torch.channels_last, 2),
            (torch.float64, torch.channels_last_3d, 3),  # The CPU's kernel gives a contiguous result.
        ):
            layer = getattr(torch.nn, f"Conv{rank}d")(3, 4, 2, dilation=2, dtype=dtype, device=world.device)
            images = torch.randn(2, 3, *[5] * rank, dtype=dtype, device=world.device).to(memory_format=layout)
            results = torch.compile(layer, dynamic=False)(images), layer(images)
            assert results[0].is_contiguous(memory_format=layout)
            torch.testing.assert_close(*results)
            torch.testing.assert_close(*(torch.autograd.grad(each.sum(), layer.weight) for each in results))
        return "ended"

    passes(program)


def test_an_index_out_of_bounds_is_an_error():
    def program(world):
        look_up = torch.compile(lambda table, indices: table[indices] + 1)
        with pytest.raises(RuntimeError, match="index out of bounds"):
            look_up(torch.ones(4, device=world.device), torch.tensor([1, 4], device=world.device))
        return "ended"

    passes(program)


def test_modes_for_a_gpu_run_and_say_once_what_they_leave_out():
    def program(world):
        rankwise.virtual.install(fuse=False)
        matrix = torch.ones(4, 4, device=world.device, requires_grad=True)
        for mode in ("reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"):
            torch.compile(lambda x: (x @ x).sum(), mode=mode)(matrix).backward()
        assert matrix.grad.unique().tolist() == [24]
        with pytest.raises(Exception, match=r"C\+\+ wrapper.* is not supported on the virtual device"):
            torch.compile(torch.sin, options={"cpp_wrapper": True})(matrix)
        return "ended"

    said = passes(program).result.transcript.text("stderr")
    assert (said.count("without device graphs"), said.count("without autotuning")) == (1, 1)


def test_collectives_can_be_reordered_by_estimates_of_time():
    def program(world):
        rankwise.virtual.install(fuse=False)

        def overlapping(matrix):
            return functional.all_reduce(matrix + 1, "sum", dist.group.WORLD) + matrix @ matrix

        matrix = torch.ones(4, 4, device=world.device)
        options = {"aten_distributed_optimizations.enable_overlap_scheduling": True}
        assert torch.compile(overlapping, options=options)(matrix).unique().tolist() == [8]
        return "ended"

    passes(program, ranks=2)
