"""A loss that is computed in chunks to save memory, and runs out of it when its gradients are summed.

On a GPU, all that such a failure leaves is a C++ stack that ends in the autograd engine.
"""

import pytest
import torch

import rankwise
from rankwise.memory import FindingError, track

ROWS, WIDTH, CHUNK = 4096, 1024, 512  # The weight takes 16 MiB.


def loss_by_slicing(weight, hidden):
    total = 0
    for start in range(0, ROWS, CHUNK):
        chunk = weight[start : start + CHUNK]
        total = total + (hidden @ chunk.T).logsumexp(-1).sum()
    return total


def loss_by_splitting(weight, hidden):
    return sum((hidden @ chunk.T).logsumexp(-1).sum() for chunk in weight.split(CHUNK))


def gradient_of(loss, device):
    weight = torch.zeros(ROWS, WIDTH, device=device)
    return torch.func.grad(loss)(weight, torch.ones(8, WIDTH, device=device))


@pytest.mark.ranks(1, devices="virtual")
def test_a_budget_names_the_spike(world):
    with pytest.raises(FindingError), track("56MiB") as tracker:
        gradient_of(loss_by_slicing, world.device)

    over_budget, spike = tracker.findings
    print(over_budget, spike, sep="\n")
    assert (over_budget.code, spike.code) == ("over-budget", "memory-spike")
    assert "from summing gradients in backward" in over_budget.hint
    summed = next(at for at in spike.locations if "gradient accumulation in backward" in at.note)
    assert summed.source == "chunk = weight[start : start + CHUNK]"


@pytest.mark.ranks(1, devices="virtual", init=False, reuse=False)
def test_a_small_device_runs_out_of_memory(world):
    rankwise.virtual.install(memory="56MiB")

    with pytest.raises(torch.OutOfMemoryError), track() as tracker:
        gradient_of(loss_by_slicing, world.device)

    finding = tracker.findings[0]
    print(finding)
    assert finding.code == "out-of-memory"
    assert "summing gradients in backward" in finding.hint
    assert finding.locations[0].source == "chunk = weight[start : start + CHUNK]"


@pytest.mark.ranks(1, devices="virtual")
@pytest.mark.memory_budget("56MiB")
def test_the_remedy_in_the_hint_fits(world):
    assert gradient_of(loss_by_splitting, world.device).shape == (ROWS, WIDTH)
