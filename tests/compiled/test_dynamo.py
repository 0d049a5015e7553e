"""Dynamo treats each virtual device as it treats CUDA."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import rankwise
from tests.support import run_on_ranks, run_script

DEVICES = [
    "virtual",
    *(pytest.param(name, marks=pytest.mark.slow) for name in ("virtual-cuda", "virtual-xpu")),
]

after_torch_2_11 = pytest.mark.skipif(torch.__version__ < "2.12", reason="Dynamo lacks this for CUDA too")


def passes(program, device, ranks=1, **options):
    ran = run_on_ranks(program, ranks=ranks, device=device, **options)
    assert not ran.findings, ran
    assert ran.values == ["ended"] * ranks


@after_torch_2_11
@pytest.mark.parametrize("device", DEVICES)
def test_streams_events_and_device_guards_go_into_one_graph(device):
    def program(world):
        @torch.compile(backend="eager", fullgraph=True)
        def traced(values):
            module = torch.get_device_module(values.device.type)
            side, done = module.Stream(), module.Event()
            side.wait_stream(module.current_stream())
            done.record()
            module.synchronize()
            with module.device(1):
                elsewhere = torch.ones(1, device=values.device.type)
            facts = module.is_available(), module.current_device()
            return values + 1, elsewhere, facts

        result, elsewhere, facts = traced(torch.ones(1, device=world.device))
        assert (result.item(), elsewhere.device.index, facts) == (2, 1, (True, 0))
        assert torch.accelerator.current_device_index() == 0
        return "ended"

    passes(program, device)


@pytest.mark.parametrize("device", DEVICES)
def test_no_frame_of_rankwise_is_compiled(device):
    def program(world):
        module = torch.get_device_module()

        @torch.compile(backend="eager")
        def broken_up(values):
            values = values + 1
            module.manual_seed(3)
            dist.all_reduce(values, async_op=True).wait()
            return values + module.memory_allocated() * 0, module.initial_seed()

        result, seed = broken_up(torch.ones(1, device=world.device))
        assert (result.item(), seed) == (2, 3)
        files = {frame.co_filename for frame in torch._dynamo.utils.get_compilation_metrics()}
        assert __file__ in files
        assert not [file for file in files if file.startswith(os.path.dirname(rankwise.__file__))]
        return "ended"

    passes(program, device)


@pytest.mark.parametrize("device", DEVICES)
def test_checkpointing_draws_the_same_numbers_again(device):
    def program(world):
        @torch.compile(backend="aot_eager", fullgraph=True)
        def dropped(values):
            return checkpoint(lambda x: (x * torch.rand_like(x)).square(), values, use_reentrant=False)

        values = torch.ones(64, device=world.device, requires_grad=True)
        result = dropped(values)
        assert not torch.equal(dropped(values), result)
        state = torch.get_device_module().get_rng_state()
        result.sum().backward()
        torch.testing.assert_close(values.grad, 2 * result)
        assert torch.equal(torch.get_device_module().get_rng_state(), state)
        return "ended"

    passes(program, device)


@after_torch_2_11
def test_del_waits_for_the_stream_that_last_used_a_tensor():
    def program(world):
        from torch._dynamo.testing import EagerAndRecordGraphs

        counter = EagerAndRecordGraphs()

        @torch.compile(backend=counter, fullgraph=True)
        def frees(values, side):
            doubled = values * 2
            with side:
                result = doubled + 1
            del doubled
            return result

        frees(torch.ones(1, device=world.device), torch.accelerator.current_stream())
        assert "sync_dealloc" in counter.graphs[0].code
        return "ended"

    passes(program, "virtual")


def test_operators_work_under_the_python_dispatcher():
    def program(world):
        with torch._dispatch.python.enable_python_dispatcher():
            assert torch.full([2], 3, device=world.device).sum().item() == 6
        return "ended"

    passes(program, "virtual")


RECOMPILING = """
import os, sys, torch, torch.distributed as dist
rank = int(os.environ["RANK"])
torch.accelerator.set_device_index(rank)
dist.init_process_group("vccl")
torch._dynamo.config.enable_compiler_collectives = True
torch.compiler.set_enable_guard_collectives(sys.argv[1] == "together")
doubled = torch.compile(lambda values: (values * 2).sum(), backend="eager")
for length in (4, 4 + rank):
    total = doubled(torch.ones(length, device="virtual"))
    dist.all_reduce(total)
    print(total.item())
dist.destroy_process_group()
"""


def test_the_compilers_own_collectives_work_and_are_checked():
    together = run_script(RECOMPILING, "together", device="virtual")
    assert not together.findings, together
    assert together.stdout.count("18.0") == 2
    alone = run_script(RECOMPILING, "alone", device="virtual")
    assert alone.codes == ["deadlock"], alone
    assert {"dist.all_reduce(total)", 'total = doubled(torch.ones(length, device="virtual"))'} <= set(
        alone.sources
    )


NEVER_COMPILES = """
import sys, torch, rankwise.virtual
rankwise.virtual.install()
weight = torch.ones(2, device="virtual", requires_grad=True)
weight.sum().backward()
assert "torch._dynamo" not in sys.modules and "torch._inductor" not in sys.modules
torch.optim.SGD([weight]).step()
assert "torch._dynamo" in sys.modules and "torch._inductor.lowering" not in sys.modules
"""


@pytest.mark.slow
def test_a_program_that_never_compiles_imports_no_more_of_the_compiler_than_torch_does():
    subprocess.run([sys.executable, "-c", NEVER_COMPILES], check=True)


def test_a_higher_order_operator_runs_under_autocast():
    def program(world):
        values = torch.ones(2, 2, device=world.device)
        with torch.autocast(world.device.type, torch.bfloat16):
            product = torch.cond(values.sum() > 0, lambda x: x @ x, lambda x: -x @ x, (values,))
        assert (product.dtype, product.sum().item()) == (torch.bfloat16, 8)
        return "ended"

    passes(program, "virtual")
