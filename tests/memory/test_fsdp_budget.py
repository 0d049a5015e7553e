import contextlib

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy

from rankwise.memory import FindingError, fsdp_budget, track
from rankwise.memory.analysis.budget import Budget, Term, Waste
from rankwise.memory.analysis.kind import Kind
from rankwise.memory.live.listening import Listener
from rankwise.support.errors import UsageError
from tests.memory.fsdp_training import train, transformer
from tests.support import run_on_ranks

N, B, R = (4 * count for count in (21_317_376, 7_084_800, 62_976))
S, b = N // 2, 18_000_000


@pytest.fixture(scope="module")
def model():
    with torch.device("meta"):
        return transformer()


def bounds(*arguments, **options):
    return {phase: budget.bytes for phase, budget in fsdp_budget(*arguments, **options).items()}


def test_the_bounds_of_pytorchs_own_test(model):
    assert bounds(model, 2) == {
        "init": S + B + 4_000_000,
        "forward": 3 * B + R + S + b,
        "backward": 4 * B + R + 2 * S + b,
        "optimizer": 4 * S + b,
        "zero_grad": 163_904_256,
    }
    kept = bounds(model, 2, reshard_after_forward=False)
    assert (kept["forward"], kept["backward"]) == (S + N + B + b, S + N + 1.5 * B + b)
    assert bounds(model, 2, offload=True) == {
        "init": 1.5 * B + 4_000_000,
        "forward": 3 * B + R + b,
        "backward": 4 * B + R + b,
        "optimizer": b,
        "zero_grad": 0,
    }
    assert bounds(model, 2, slack="16MB")["optimizer"] == 4 * S + 16_000_000


def test_policies_and_optimizers_as_objects(model):
    assert bounds(model, 2, offload=CPUOffloadPolicy()) == bounds(model, 2, offload=True)
    assert bounds(model, 2, offload=OffloadPolicy()) == bounds(model, 2)
    assert bounds(model, 2, mixed_precision=torch.bfloat16)["forward"] == (3 * B + R) // 2 + S + b
    for optimizer, states in [
        ("SGD", 0),
        (torch.optim.AdamW, 2),
        (torch.optim.SGD(model.parameters(), momentum=0.9), 1),
        (torch.optim.Adam(model.parameters(), amsgrad=True), 3),
        (4, 4),
    ]:
        assert bounds(model, 2, optimizer=optimizer)["zero_grad"] == (1 + states) * S + 2 * b
    assert bounds(model, 2, optimizer=torch.optim.Adam(model.parameters()))["optimizer"] == 5 * S + b


def test_frozen_parameters_have_no_gradient_and_no_state():
    model = nn.Sequential(nn.Linear(4, 4, bias=False).requires_grad_(False), nn.Linear(4, 4, bias=False))
    assert bounds(model, 2, slack=0)["optimizer"] == 64 + 3 * 32


def test_blocks_by_class_or_by_module(model):
    assert bounds(model, 2, blocks=type(model.layers[0])) == bounds(model, 2, blocks=model.layers)
    assert bounds(model, 2, blocks=model.layers) == bounds(model, 2)
    assert bounds(model, 2, blocks=model.layers[0]) == bounds(model, 2, blocks=[model.layers[0]])
    assert bounds(model, 2, blocks=nn.ModuleDict({"0": model.layers[0]}))["init"] == S + N - B + 4_000_000
    assert bounds(model, 2, blocks=[])["init"] == S + N + 4_000_000


def test_a_70b_job_is_sized_on_meta():
    with torch.device("meta"):
        model = transformer(vocab_size=128_256, n_layers=84, dim=8192, n_heads=64)
    count = sum(parameter.numel() for parameter in model.parameters())
    budget = fsdp_budget(model, 64, mixed_precision=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    assert count // 10**9 == 69
    assert budget["zero_grad"].bytes == pytest.approx(3 * 4 * count / 64 + 2 * b, rel=1e-4)
    assert budget.peak_bytes == budget["backward"].later_bytes
    assert "[2S]" in str(budget)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"world_size": 0}, "at least 1"),
        ({"optimizer": "lion"}, "unknown optimizer 'lion'"),
        ({"reshard_after_forward": 2}, "not modelled"),
        ({"offload": "no"}, "offload must be"),
        ({"mixed_precision": "half"}, "mixed_precision must be"),
        ({"blocks": nn.Conv2d}, "matches no module"),
        ({"blocks": 3}, "matches no module"),
        ({"model": nn.ReLU()}, "no parameters"),
    ],
)
def test_bad_arguments(model, options, cause):
    with pytest.raises(UsageError, match=cause):
        fsdp_budget(**{"model": model, "world_size": 2, **options})


def test_a_job_without_resharding_is_sized_with_the_stale_all_gather(model):
    budget = fsdp_budget(model, 2, reshard_after_forward=False)
    assert budget.peak_bytes == 3 * S + N + 2 * B + b
    assert "forward can go over by 27.0 MiB" in str(budget)


def used_and_allowed(*trainings):
    ran = run_on_ranks(lambda: [train(**options) for options in trainings], device="virtual")
    assert ran.codes == [], ran
    return [training for rank in ran.values for training in rank]


def test_that_model_stays_inside_its_bounds_on_two_devices():
    trainings = used_and_allowed({"steps": 1}, {"steps": 1, "offload": True})
    for training in trainings:
        assert all(used <= allowed + 100 for used, allowed in training.values()), training
    assert trainings[0]["zero_grad"] == (pytest.approx(3 * S, abs=1000), 163_904_256)


def test_without_resharding_forward_misses_by_fsdps_stale_all_gather_and_says_so():
    ran = run_on_ranks(lambda: train(steps=1, reshard_after_forward=False), device="virtual")
    (finding,) = ran.findings
    assert (finding.code, finding.severity) == ("over-budget", "warning")
    assert "'forward'" in finding.message
    assert "previous block's all-gather" in finding.hint
    for training in ran.values:
        assert training.pop("forward") == (pytest.approx(S + N + 2 * B, abs=10**6), S + N + B + b)
        assert all(used <= allowed for used, allowed in training.values()), training


@pytest.mark.parametrize(
    ("kind", "size", "severity"),
    [(Kind.OTHER, 1500, "warning"), (Kind.OTHER, 1501, "error"), (Kind.COMMUNICATION, 1001, "error")],
)
def test_known_waste_excuses_only_its_own_kind_and_size(kind, size, severity, monkeypatch):
    heard = []
    monkeypatch.setattr(
        "rankwise.memory.live.tracker.listeners", [Listener(heard.append, lambda _curve: None)]
    )
    budget = Budget((Term("x", 1000, Kind.OTHER),), waste=Waste(500, kind, "torch keeps it"))
    with contextlib.suppress(FindingError), track(budget, device="cpu") as tracker:
        _kept = torch.empty(size, dtype=torch.uint8)
    assert [(finding.code, finding.severity) for finding in tracker.findings] == [("over-budget", severity)]
    assert [finding.hint for finding in heard] == ["torch keeps it"] * (severity == "warning")


def test_other_shapes_and_later_steps_are_bounded_closely():
    small = {"dim": 256, "n_heads": 4, "n_layers": 3}
    wide = small | {"vocab_size": 8000}
    trainings = [
        {"shape": small, "optimizer_in_backward": True},
        {"shape": wide, "foreach": True},
        {"shape": wide | {"weight_tying": True}},
        {
            "shape": wide,
            "mixed_precision": MixedPrecisionPolicy(torch.bfloat16),
            "reshard_after_forward": False,
        },
    ]
    for training in used_and_allowed(*(options | {"slack": "2MB"} for options in trainings)):
        assert all(0.6 * allowed < used <= allowed for used, allowed in training.values()), training
