"""A feature that only CUDA has, and that is off here with no error, is a warning at its line."""

import inspect

import pytest
import torch
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import rankwise
from tests.runner.suite import run_suite
from tests.support import run_on_ranks, run_script


def autocast(kind, device):
    for _ in range(2):
        with torch.autocast(kind):  # fault
            torch.ones(2, 2, device=device).square()


def autocast_suspended(kind, device):
    with torch.autocast(kind, enabled=False):
        pass
    with torch.autocast(device.type):
        with torch.autocast(kind, enabled=False):  # fault
            pass
        torch.ones(2, device=device)


def float32_autocast(kind, device):
    with torch.autocast(device.type, dtype=torch.float32, enabled=kind == "cuda"):  # fault
        pass


def scaler(kind, device):
    torch.amp.GradScaler(enabled=False)
    torch.amp.GradScaler(kind)  # fault


def custom_forward(kind, device):
    class Double(torch.autograd.Function):
        @torch.amp.custom_fwd(device_type=kind, cast_inputs=torch.float32)  # fault
        def forward(ctx, values):
            return values * 2

        @torch.amp.custom_bwd(device_type=kind)
        def backward(ctx, gradient):
            return gradient * 2

    values = torch.ones(2, device=device, requires_grad=True)
    Double.apply(values).sum().backward()
    with torch.autocast(device.type):
        Double.apply(values).sum().backward()


def pinned_stager(kind, device):
    DefaultStager(StagingOptions(kind == "cuda", False, False, False))  # fault


FEATURES = [autocast, autocast_suspended, float32_autocast, scaler, custom_forward, pinned_stager]


def run(feature, kind, device):
    return run_on_ranks(lambda world: feature(kind, world.device), ranks=1, device=device)


@pytest.mark.parametrize("feature", FEATURES)
def test_it_is_one_warning_at_its_line(feature):
    ran = run(feature, "cuda", "virtual")
    assert [(found.code, found.severity) for found in ran.findings] == [("cuda-gated-feature", "warning")], (
        ran
    )
    assert ran.sources == [
        line.strip() for line in inspect.getsource(feature).splitlines() if "# fault" in line
    ]
    assert not run(feature, "virtual", "virtual").findings


@pytest.mark.parametrize("device", ["cpu", pytest.param("virtual-cuda", marks=pytest.mark.slow)])
def test_nothing_is_lost_on_cuda_and_nothing_is_expected_of_the_cpu(device):
    ran = run_on_ranks(
        lambda world: [each("cuda", world.device) for each in FEATURES], ranks=1, device=device
    )
    assert not ran.findings, ran


def test_autocast_for_xpu_is_named_and_can_be_ignored():
    def program(world):
        with rankwise.ignore("cuda-gated-feature"):
            scaler("cuda", world.device)
        autocast("xpu", world.device)

    (finding,) = run_on_ranks(program, ranks=1, device="virtual").findings
    assert finding.message == 'autocast("xpu") does nothing on virtual'


def test_what_a_module_makes_on_import_is_named_in_the_tests_that_use_it(tmp_path):
    source = """
    SCALER = torch.amp.GradScaler()
    SWITCHED_OFF = torch.amp.GradScaler(enabled=False)

    @torch.autocast("cuda")
    def square(values):
        return values @ values

    @pytest.mark.ranks(1)
    def test_uses_both(world):
        SCALER.scale(square(torch.ones(2, 2, device=world.device)))

    @pytest.mark.ranks(1)
    def test_uses_neither(world):
        SWITCHED_OFF.scale(torch.ones(2, 2, device=world.device))
    """
    run = run_suite(tmp_path, source, device=None)
    sources = [finding.locations[0].source for finding in run["test_uses_both"].findings]
    assert sources == ['@torch.autocast("cuda")', "SCALER = torch.amp.GradScaler()"], run
    assert not run["test_uses_neither"].findings


@pytest.mark.slow
def test_compilers_and_copies_do_not_notice_the_watch():
    source = """
    import copy, pickle, torch

    class Double(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="virtual")
        def forward(ctx, values):
            return values * 2

        @staticmethod
        @torch.amp.custom_bwd(device_type="virtual")
        def backward(ctx, gradient):
            return gradient * 2

    scaler = pickle.loads(pickle.dumps(copy.deepcopy(torch.amp.GradScaler("virtual"))))
    outer = torch.autocast("virtual")

    @torch.compile(backend="aot_eager", fullgraph=True)
    def compiled(values):
        with torch.autocast("virtual"):
            return Double.apply(values @ values)

    @torch.compile(backend="aot_eager")
    def with_a_break(values):
        with outer:
            print(end="")
            return scaler.scale(values @ values).half()

    class Own(torch.autocast):
        pass

    def with_a_subclass(values):
        with Own("virtual"):
            return values @ values

    @torch.jit.script
    def scripted(values):
        with torch.autocast("cpu", enabled=False):
            return values + 1

    values = torch.ones(2, 2, device="virtual", requires_grad=True)
    compiled(values).sum().backward()
    assert compiled(values).dtype == with_a_break(values).dtype == torch.float16
    if torch.__version__ >= "2.13":  # An older Dynamo cannot trace a subclass on any device.
        assert torch.compile(with_a_subclass, backend="eager", fullgraph=True)(values).dtype == torch.float16
    assert not any("feature_hooks" in str(code()) for code in torch._dynamo.convert_frame.input_codes.seen)
    assert scripted(torch.ones(1)).item() == 2
    """
    ran = run_script(source, ranks=1, device="virtual")
    assert not ran.findings, ran
