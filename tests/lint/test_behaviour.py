"""Runs code before and after the fix, and compares what it does."""

import textwrap
import warnings

import pytest
import torch

from tests.lint.helpers import fixed_file
from tests.support import run_on_ranks, run_script

# Each program leaves what it observed in `result`.
PROGRAMS = {
    "fallback": 'result = torch.ones(1, device="cuda" if torch.cuda.is_available() else "cpu").device',
    "no fallback": "result = torch.ones(1).cuda().device",
    "module": "result = torch.nn.Linear(1, 1).cuda().weight.device",
    "index": "rank = 1\nresult = torch.ones(1).cuda(rank).device",
    "index that is None": "rank = None\nresult = torch.ones(1).cuda(rank).device",
    "device object": 'rank = 1\nresult = torch.device(f"cuda:{rank}"), torch.device("cuda:%d" % 1.0)',
    "fallback by exception": """
        try:
            torch.cuda.synchronize()
            result = torch.ones(1).cuda().device
        except (AssertionError, RuntimeError) as error:
            result = type(error)
    """,
    "queries": "result = torch.cuda.is_available(), torch.cuda.device_count()",
    "selection": """
        torch.cuda.set_device(device=1)
        result = torch.cuda.current_device()
        torch.cuda.set_device(0)
    """,
    "no selection": "result = torch.cuda.set_device(-1)",
    "device context": "with torch.cuda.device(1):\n    result = torch.ones(1, device='cuda').device",
    "memory": """
        torch.cuda.empty_cache()
        before = torch.cuda.memory_allocated(device=0)
        result = torch.cuda.memory_allocated() - before, torch.cuda.max_memory_allocated() >= 0
    """,
    "guarded memory": """
        result = None
        if torch.cuda.is_available():
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated(device=0)
            kept = torch.ones(1024, device="cuda:0")
            result = torch.cuda.max_memory_allocated(0) - before
    """,
    "skipped class": """
        import unittest
        @unittest.skipUnless(torch.cuda.is_available(), "")
        class Tests:
            baseline = torch.cuda.memory_allocated()
        result = Tests.baseline >= 0
    """,
    "flag set elsewhere": """
        import types
        options = types.SimpleNamespace()
        options.on = torch.cuda.is_available()
        vars(options).update(on=True)
        result = options.on and torch.cuda.empty_cache()
    """,
    "seed": """
        torch.manual_seed(0)
        torch.cuda.manual_seed(1)
        torch.cuda.manual_seed_all(2)
        result = torch.rand(2).tolist()
    """,
    "autocast": """
        with torch.cuda.amp.autocast(True):
            result = (torch.ones(2, 2) @ torch.ones(2, 2)).dtype, torch.is_autocast_enabled("cpu")
    """,
    "nested autocast": """
        with torch.autocast("cuda", torch.bfloat16, enabled=False), torch.cuda.amp.autocast():
            result = torch.get_autocast_dtype("cuda")
    """,
    "scaler": "result = torch.cuda.amp.GradScaler(4.0).get_scale(), torch.amp.GradScaler().is_enabled()",
    "custom function": """
        class Twice(torch.autograd.Function):
            @staticmethod
            @torch.cuda.amp.custom_fwd(cast_inputs=torch.float16)
            def forward(ctx, x):
                return 2 * x
        with torch.autocast("cpu"):
            result = Twice.apply(torch.ones(1)).dtype
    """,
    "streams": """
        side, done = torch.cuda.Stream(), torch.cuda.Event()
        with torch.cuda.stream(side):
            result = torch.cuda.current_stream() == side
            done.record()
        torch.cuda.current_stream().wait_event(done)
    """,
    "comparison": """
        def test():
            assert not torch.ones(1).is_cuda
        result = test()
    """,
    "backend": 'backend = "nccl"\nbackends = ["cpu:gloo,cuda:nccl"]\nresult = backend, backends',
    "backend with fallback": 'result = backend = "nccl" if torch.cuda.is_available() else "gloo"',
    "profiler": "from torch.profiler import ProfilerActivity\nresult = ProfilerActivity.CUDA.name",
    "out of memory": "result = torch.cuda.OutOfMemoryError.__name__",
}


def versions(name):
    before = f"import torch\n{textwrap.dedent(PROGRAMS[name])}\n"
    after = fixed_file(before)
    assert after != before
    return before, after


def outcome(program):
    namespace = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            exec(program, namespace)
        except (AssertionError, AttributeError, RuntimeError):
            return "raises"
    return repr(namespace["result"])


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_fix_keeps_behaviour_on_this_machine(name):
    if torch.accelerator.is_available() and not torch.cuda.is_available():
        pytest.skip("on another accelerator a fix is meant to change what the code does")
    before, after = versions(name)
    assert outcome(after) == outcome(before)


def outcomes(programs):
    return {name: outcome(program) for name, program in programs.items()}


@pytest.fixture(scope="module")
def on_virtual():
    ran = run_on_ranks(outcomes, {name: versions(name)[1] for name in PROGRAMS}, ranks=1, device="virtual")
    assert ran.values, ran
    return ran.values[0]


@pytest.mark.parametrize("name", PROGRAMS)
def test_fixed_code_runs_on_another_accelerator(name, on_virtual):
    assert on_virtual[name] != "raises"
    assert "cuda" not in on_virtual[name]
    assert "nccl" not in on_virtual[name]


def test_a_ported_training_script_runs_on_two_virtual_devices():
    script = """
        import os

        import torch
        from torch import distributed as dist
        from torch.cuda.amp import GradScaler, autocast

        rank = int(os.environ["LOCAL_RANK"])
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1).cuda(), device_ids=[rank])
        optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.1), GradScaler(2.0)
        with autocast():
            loss = model(torch.full((1, 2), 1.0 + rank, device=f"cuda:{rank}")).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        torch.cuda.synchronize()
        print(loss.device.index, model.module.weight.grad.tolist())
        dist.destroy_process_group()
    """
    ran = run_script(fixed_file(script), device="virtual")
    assert ran.codes == [], ran
    assert all(f"{rank} [[1.5, 1.5]]" in ran.stdout for rank in range(2)), ran
