"""Errors about devices become findings at the user's line."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.support import run_on_ranks

needs_no_cuda = pytest.mark.skipif(torch.cuda.is_available(), reason="these calls work where there is CUDA")


def refuse():
    raise RuntimeError("this model requires CUDA")


@needs_no_cuda
@pytest.mark.parametrize(
    ("call", "hint"),
    [
        (lambda: torch.cuda.synchronize(), "torch.accelerator.synchronize"),
        (lambda: torch.cuda.set_device(0), "torch.accelerator.set_device_index"),
        (lambda: torch.cuda.current_device(), "torch.accelerator.current_device_index"),
        (lambda: torch.cuda.reset_peak_memory_stats(), "torch.accelerator.reset_peak_memory_stats"),
        (lambda: torch.cuda.Stream(), "torch.Stream"),
        (lambda: torch.cuda.Event(enable_timing=True).record(), "torch.Event"),
        (lambda: torch.cuda.get_device_name(), "torch.get_device_module().get_device_name"),
        (lambda: torch.cuda.FloatTensor([1]), "torch.tensor"),
        (lambda: torch.cuda.CUDAGraph().replay(), "no generic form"),
        (lambda: torch.ones(1).cuda(), ".to(device)"),
        (lambda: torch.ones(1, device="cuda:0"), ".to(device)"),
        (lambda: nn.Linear(1, 1).to("cuda"), ".to(device)"),
        (lambda: torch.Generator("cuda").seed(), ".to(device)"),
        (lambda: dist.new_group(backend="nccl"), "get_default_backend_for_device"),
    ],
)
def test_hard_coded_cuda_gets_its_generic_form(call, hint):
    ran = run_on_ranks(call, ranks=1, device="virtual")
    assert ran.codes == ["hard-coded-device"], ran
    assert hint in ran.findings[0].hint
    assert ran.findings[0].locations[0].line == call.__code__.co_firstlineno


@pytest.mark.skipif(torch.xpu.is_available(), reason="these calls work where there is an XPU")
@pytest.mark.parametrize(
    ("call", "message", "hint"),
    [
        (lambda: torch.xpu.Stream(), "torch.xpu.Stream works only on XPU", "torch.Stream"),
        (lambda: torch.xpu.set_device(0), "torch.xpu.set_device", "torch.accelerator.set_device_index"),
        (lambda: torch.xpu.XPUGraph(), "torch.xpu.XPUGraph", "torch.xpu.is_available()"),
        (lambda: torch.ones(1).xpu(), "asks for XPU", ".to(device)"),
        (lambda: torch.Generator("xpu").seed(), "asks for XPU", ".to(device)"),
        (lambda: dist.new_group(backend="xccl"), "asks for XCCL", "get_default_backend_for_device"),
    ],
)
def test_hard_coded_xpu_is_named_as_xpu(call, message, hint):
    (finding,) = run_on_ranks(call, ranks=1, device="virtual").findings
    assert finding.code == "hard-coded-device"
    assert message in finding.message
    assert hint in finding.hint
    assert "cuda" not in f"{finding.message} {finding.hint}".lower()


@needs_no_cuda
def test_it_is_explained_on_the_cpu_too():
    assert run_on_ranks(lambda: torch.ones(1).cuda(), ranks=2).codes == ["hard-coded-device"]


@pytest.mark.parametrize(
    "call",
    [
        lambda device: nn.Linear(2, 2)(torch.ones(2, device=device)),
        lambda device: nn.Embedding(2, 2, device=device)(torch.tensor([0, 1])),
        lambda device: nn.LSTM(2, 2)(torch.ones(1, 2, device=device)),
        lambda device: nn.functional.cross_entropy(torch.ones(1, 2, device=device), torch.tensor([0])),
        lambda device: nn.functional.scaled_dot_product_attention(
            *[torch.ones(1, 1, 2, 2, device=device)] * 2, torch.ones(1, 1, 2, 2)
        ),
        lambda device: torch.ones(2, device=device).masked_fill(torch.tensor([True, False]), 0),
        lambda device: torch.ones(2, device=device).numpy(),
        lambda device: torch.rand(2, device=device, generator=torch.Generator()),
        lambda device: dist.all_reduce(torch.ones(2)),
        lambda device: dist.all_gather([torch.ones(2)], torch.ones(2, device=device)),
    ],
)
def test_a_tensor_left_on_the_host(call):
    ran = run_on_ranks(lambda world: call(world.device), ranks=1, device="virtual", backend="vccl")
    assert ran.codes == ["device-mismatch"], ran
    assert "lambda device" in ran.sources[0]


def test_a_feature_that_torch_keeps_for_cuda_is_named():
    def program():
        nn.DataParallel(nn.Linear(2, 2).to("virtual"))(torch.ones(2, 2, device="virtual"))

    (finding,) = run_on_ranks(program, ranks=1, device="virtual").findings
    assert finding.message.startswith("nn.DataParallel is not supported on the virtual device")
    assert "--device cpu" in finding.hint


@pytest.mark.parametrize("call", [refuse, lambda: torch.ones(2, device="virtual").view(3)])
def test_other_errors_are_left_as_they_are(call):
    assert run_on_ranks(call, ranks=1, device="virtual").codes == ["rank-failed"]
