"""A program's own Triton kernels, with nothing set in its environment."""

import importlib
import os
import time

import pytest
import torch
from torch.testing import assert_close

from tests.support import run_on_ranks

on_each = pytest.mark.parametrize("device", ["virtual", "virtual-cuda", "virtual-xpu"])


def run(program, *arguments, device="virtual", ranks=1):
    def with_kernels(world):
        program(importlib.import_module("tests.stacks.triton_kernels"), world.device, *arguments)

    return run_on_ranks(with_kernels, ranks=ranks, device=device)


@on_each
def test_results(device):
    def program(kernels, device):
        torch.manual_seed(0)
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            source = torch.randn(16, 16, device=device).to(dtype)
            target = torch.empty(16, 16, device=device)
            kernels.mix[(1,)](source, target, 0.5, WIDTH=16, num_warps=8)
            smooth = source.float().tanh() + torch.tensor(0.5).sigmoid().erfinv()
            expected = (source * source - 1).float() @ source.float() + smooth + source.abs().sum(0)
            assert_close(target, expected, atol=0.1 if dtype == torch.float16 else 1e-4, rtol=0)

            bins, lock = torch.zeros(3, dtype=dtype, device=device), torch.zeros(1, device=device).int()
            indices = torch.arange(16, device=device) % 3
            kernels.count_into[(2,)](
                bins, indices, torch.full((16,), 0.5, dtype=dtype, device=device), lock, 8
            )
            assert bins.tolist() == [3, 2.5, 2.5]

        for dtype in (torch.bfloat16, torch.float8_e4m3fn):
            target = torch.empty(256, dtype=dtype, device=device)
            source = torch.randn(256, device=device)
            kernels.double[(2,)](source, target, 256, 128)
            assert_close(target.float(), (2 * source).to(dtype).float(), atol=0, rtol=0)

        target = torch.ones(10, device=device)
        kernels.add_in_place(target, torch.arange(10.0, device=device))
        assert target.tolist() == list(range(1, 11))

        parts = [torch.full((2,), value, device=device) for value in (3.0, 4.0)]
        kernels.gather_first[(2,)](torch.tensor([part.data_ptr() for part in parts], device=device), target)
        assert target[:2].tolist() == [3, 4]

    ran = run(program, device=device)
    assert not ran.findings, ran


@pytest.mark.parametrize("case", ["missing wait", "wait", "two readers", "other columns", "same columns"])
def test_races(case):
    def program(kernels, device):
        source, target = torch.ones(8, 8, device=device), torch.zeros(8, 8, device=device)
        torch.accelerator.synchronize()
        with (side := torch.Stream(device)):
            kernels.copy_columns[(1,)](source, target, 8, ROWS=8, COLUMNS=4)
        if case == "wait":
            torch.accelerator.current_stream().wait_stream(side)
        used = {"two readers": source, "other columns": target[:, 4:], "same columns": target[:, 3:]}
        used.get(case, target).sum()
        torch.accelerator.synchronize()

    ran = run(program)
    if case not in ("missing wait", "same columns"):
        assert not ran.findings, ran
        return
    assert ran.codes == ["stream-race"], ran
    assert "that copy_columns may still be writing on stream 1" in ran.findings[0].message
    assert [source[:20] for source in ran.sources] == ["kernels.copy_columns", "used.get(case, targe"]


def test_pinned_memory_is_the_kernels_until_the_host_waits():
    def program(kernels, device):
        source, target, filled = (torch.ones(8, 8).pin_memory() for _ in range(3))
        for _ in range(2):
            kernels.copy_columns[(1,)](source, target, 8, ROWS=8, COLUMNS=4)
        source.sum(), source[:, 4:].zero_(), target[:, 4:].sum()
        target[:, 3:].sum()
        torch.accelerator.synchronize()
        kernels.double[(1,)](source, target, 8, 8)
        source[0].zero_()
        torch.accelerator.synchronize()
        target.add_(source.zero_())

        with torch.Stream(device):
            filled.copy_(torch.ones(8, 8, device=device), non_blocking=True)
        kernels.double[(1,)](filled, torch.empty(8, device=device), 8, 8)
        torch.accelerator.synchronize()

    ran = run(program)
    assert [finding.message for finding in ran.findings] == [
        "the host reads a tensor that the kernel copy_columns may still be filling",
        "the host writes a tensor that the kernel double may still be reading",
        "double reads memory on the default stream that copy_ may still be writing on stream 1",
    ], ran
    assert [ran.sources[1], ran.sources[3]] == ["target[:, 3:].sum()", "source[0].zero_()"]


def test_pinned_memory_that_a_kernel_picks_from_races_only_as_a_whole():
    def program(kernels, device):
        bins, lock = torch.zeros(128**2).pin_memory(), torch.zeros(1, device=device).int()
        squares = torch.arange(128, device=device) ** 2
        kernels.count_into[(1,)](bins, squares, torch.ones(128, device=device), lock, 128)
        bins[5:9].zero_()
        bins.sum()
        torch.accelerator.synchronize()

    ran = run(program)
    assert ran.codes == ["host-race"], ran
    assert ran.sources[1] == "bins.sum()"


def test_a_kernel_waits_for_what_a_peer_sends():
    def program(kernels, device):
        source, target = torch.ones(8, device=device), torch.empty(8, device=device)
        torch.distributed.all_reduce(source)
        if device.index:
            time.sleep(1)
        torch.distributed.all_reduce(source)
        kernels.double[(1,)](source, target, 8, 8)
        assert target.tolist() == [8] * 8

    ran = run(program, ranks=2)
    assert not ran.findings, ran


@pytest.mark.parametrize(
    ("lengths", "message", "line"),
    [
        ((7, 8), "double reads element 7 of source, whose memory ends after 7", "values = tl.load("),
        ((8, 5), "double writes element 5 of target, whose memory ends after 5", "tl.store(target "),
    ],
)
def test_out_of_bounds(lengths, message, line):
    def program(kernels, device):
        source, target = (torch.ones(length, device=device) for length in lengths)
        for _ in range(3):
            kernels.double[(2,)](source, target, 8, 4)

    ran = run(program)
    assert ran.codes == ["out-of-bounds"], ran
    assert ran.findings[0].message == message
    assert ran.sources[0].startswith(line)
    assert ran.sources[1].startswith("kernels.double[")


def test_an_access_that_lands_in_another_argument_is_out_of_bounds():
    def program(kernels, device):
        source, target = torch.ones(1, device=device), torch.zeros(1, device=device)
        distance = (target.data_ptr() - source.data_ptr()) // 4
        kernels.copy_columns[(1,)](source, target, distance, ROWS=2, COLUMNS=1)

    ran = run(program)
    assert ran.codes == ["out-of-bounds"], ran
    assert ran.findings[0].message.startswith("copy_columns reads element")


def test_a_tensor_left_on_the_host():
    ran = run(lambda kernels, device: kernels.double[(1,)](torch.ones(8), torch.ones(8, device=device), 8, 8))
    assert ran.codes == ["device-mismatch"], ran


@pytest.mark.parametrize("device", ["virtual", "virtual-cuda"])
def test_in_a_compiled_graph(device):
    def program(kernels, device):
        def step(source):
            total = source.detach().cos()
            kernels.add_in_place(total, source.detach())
            return kernels.doubled(source.sin()) * total

        compiled = torch.compile(step, fullgraph=True, dynamic=True)
        for length in (10, 21):
            source = torch.randn(length, device=device, requires_grad=True)
            result, expected = compiled(source), 2 * source.sin() * (source.cos() + source).detach()
            assert_close(result, expected)
            assert_close(*(torch.autograd.grad(each.sum(), source) for each in (result, expected)))

        torch.accelerator.synchronize()
        with torch.Stream(device):
            source = source.detach() + 1
        torch.compile(kernels.doubled, fullgraph=True)(source)

    ran = run(program, device=device)
    assert ran.codes == ["stream-race"], ran
    assert ran.findings[0].message.startswith("double reads")


def test_with_tritons_own_switch_for_its_interpreter():
    def program(world):
        os.environ["TRITON_INTERPRET"] = "1"
        kernels = importlib.import_module("tests.stacks.triton_kernels")
        for device in ("cpu", world.device):
            target = torch.zeros(8, device=device)
            kernels.double[(1,)](torch.ones(8, device=device), target, 8, 8)
            assert target.tolist() == [2] * 8
        kernels.double[(1,)](target[:4].clone(), target, 8, 8)

    assert run_on_ranks(program, ranks=1, device="virtual").codes == ["out-of-bounds"]
