"""Compiled code is checked like eager code, and findings point at the program's own lines."""

import linecache

import pytest
import torch
import torch.distributed as dist

from tests.compiled import races
from tests.support import run_on_ranks, run_script

AROUND = [races.before, races.inside, races.after]
OTHERS = [case for case in races.EXPECTED if case not in AROUND]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("device", "cases"),
    [("virtual", AROUND), slow("virtual", OTHERS), slow("virtual-cuda", AROUND), slow("virtual-xpu", AROUND)],
)
def test_a_missing_wait_is_found_at_its_operators_and_its_twin_is_silent(device, cases):
    names = [case.__name__ for case in cases]
    correct = run_on_ranks(races.run, names, True, ranks=1, device=device, timeout=600)
    faulty = run_on_ranks(races.run, names, False, ranks=1, device=device, timeout=600)
    expected = {case: ("stream-race", *races.EXPECTED[case]) for case in cases}
    warnings = []
    if races.inside in cases and torch.__version__ < "2.12":
        warnings = [("dropped-stream", "early = values.exp()")]
        expected[races.inside] = warnings[0]
    assert codes_and_sources(correct) == warnings, correct
    assert sorted(codes_and_sources(faulty)) == sorted(expected.values()), faulty


def codes_and_sources(ran):
    return [(finding.code, *(at.source for at in finding.locations)) for finding in ran.findings]


@pytest.mark.parametrize("backend", ["eager", slow("aot_eager")])
def test_a_backend_that_drops_a_stream_is_warned_of(backend):
    def program(world):
        module = torch.get_device_module()

        @torch.compile(backend=backend, fullgraph=True)
        def on_stream(values, stream):
            with stream:
                early = values.exp()
            return early + 1

        @torch.compile(backend=backend, fullgraph=True)
        def on_current(values):
            with module.current_stream():
                return values.sin()

        values = torch.ones(2, device=world.device)
        on_current(values)
        on_stream(values, module.Stream())

    ran = run_on_ranks(program, ranks=1, device="virtual")
    assert codes_and_sources(ran) == [("dropped-stream", "early = values.exp()")], ran
    assert ran.findings[0].severity == "warning"


MISMATCH = """
import os, sys, torch, torch.distributed as dist
from torch.distributed._functional_collectives import all_reduce
{padding}
rank, device = int(os.environ["RANK"]), sys.argv[1]
if device != "cpu":
    torch.accelerator.set_device_index(rank)
dist.init_process_group()

@torch.compile(options=dict(fallback_by_default=True))
def total(values):
    doubled = values * 2
    summed = all_reduce(doubled, "sum", dist.group.WORLD)
    return summed + 1

total(torch.ones(2 + rank, device=device)).tolist()
"""


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "virtual"])
def test_a_compiled_collective_is_shown_at_its_line_even_when_the_graph_was_cached_from_another(device):
    for padding in ("", "\n\n"):
        ran = run_script(MISMATCH.format(padding=padding), device, device=device)
        assert ran.codes == ["shape-mismatch"], ran
        assert {at.line for at in ran.findings[0].locations} == {13 + len(padding), 16 + len(padding)}


@pytest.mark.slow
def test_a_kernel_that_needs_a_late_peer_does_not_hold_the_host_up():
    def program(world):
        values = torch.ones(64, device=world.device)
        races.fused(values)
        host = dist.new_group(backend="gloo")
        dist.all_reduce(values)
        dist.barrier(host)
        if world.rank == 1:
            dist.barrier(host)
        dist.all_reduce(values)
        result = races.fused(values)
        del values
        if world.rank == 0:
            dist.barrier(host)
        torch.testing.assert_close(result.cpu(), torch.full((64,), 8.0).sin())

    ran = run_on_ranks(program, device="virtual", timeout=600)
    assert not ran.findings, ran


@pytest.mark.slow
@pytest.mark.parametrize("waits", [True, False])
def test_a_kernel_on_the_host_must_wait_for_a_non_blocking_copy(waits):
    def program(world):
        on_host = torch.ones(64, device=world.device).to("cpu", non_blocking=True)
        if waits:
            torch.accelerator.synchronize()
        races.fused(on_host)

    ran = run_on_ranks(program, ranks=1, device="virtual", timeout=600)
    assert ran.codes == ([] if waits else ["host-race"]), ran
    assert ran.sources[1:] == ([] if waits else ["doubled = values * 2"])


@pytest.mark.slow
def test_a_freed_input_is_found_before_the_kernel_runs():
    def program(world):
        values = torch.ones(64, device=world.device)
        races.fused(values)
        values.untyped_storage().resize_(0)
        races.fused(values)

    ran = run_on_ranks(program, ranks=1, device="virtual", timeout=600)
    assert (ran.codes, ran.sources) == (["use-after-free"], ["doubled = values * 2"]), ran


@pytest.mark.slow
def test_only_the_buffers_that_fusion_leaves_are_counted():
    def program(world):
        from rankwise.memory import track

        def chain(values):
            shifted = (values + 1).sin()
            return (shifted * 3).cos()

        values, compiled = torch.ones(2**18, device=world.device), torch.compile(chain)
        compiled(values)
        with track() as tracked:
            kept = compiled(values)
        del kept
        return tracked.peak_bytes, str(tracked.usage)

    ran = run_on_ranks(program, ranks=1, device="virtual", timeout=600)
    assert not ran.findings, ran
    growth, report = ran.values[0]
    assert growth == 2**20
    path, _, line = report.split()[-1].rpartition(":")
    assert linecache.getline(path, int(line)).strip() == "return (shifted * 3).cos()"


def on_two_devices(values):
    shifted = values + 1
    return shifted + torch.ones(3)


def on_cuda(values):
    return values.cuda() + 1


# An older build for CUDA traces the call, and fails only when the graph runs.
IS_TRACED = torch.version.cuda and torch.__version__ < "2.14"
LINE_OF_CUDA = "def on_cuda(values):" if IS_TRACED else "return values.cuda() + 1"


def of_two_sizes(values):
    return values @ values[:2]


def failing_backend(graph, inputs):
    raise KeyError("no such kernel")


@pytest.mark.parametrize(
    ("function", "backend", "code", "words", "line"),
    [
        (on_two_devices, "eager", "device-mismatch", "virtual:0", "return shifted + torch.ones(3)"),
        (on_cuda, "eager", "hard-coded-device", "CUDA", LINE_OF_CUDA),
        (of_two_sizes, "eager", "rank-failed", "inconsistent tensor size", "return values @ values[:2]"),
        (torch.sin, failing_backend, "rank-failed", "no such kernel", 'raise KeyError("no such kernel")'),
    ],
)
def test_an_error_is_told_by_its_cause_beneath_the_compilers_wrapper(function, backend, code, words, line):
    def program(world):
        torch.compile(function, backend=backend)(torch.ones(3, device=world.device))

    ran = run_on_ranks(program, ranks=1, device="virtual")
    assert (ran.codes, ran.sources) == ([code], [line]), ran
    assert words in ran.findings[0].message
