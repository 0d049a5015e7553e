"""Gradients that stay active after `zero_grad`, because `record_stream` was called on them.

A plain assertion on such a run says only that one number is larger than another.
"""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from rankwise.memory import FindingError, fsdp_budget, track


def train_one_step(world, after_reduce_scatter=None):
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(12)))
    budget = fsdp_budget(model, world.size, slack="1MB")

    with track(phases=budget) as tracker:
        with tracker.phase("init"):
            for block in model:
                fully_shard(block, mesh=world.mesh())
                if after_reduce_scatter:
                    block.set_all_reduce_hook(after_reduce_scatter)
            fully_shard(model, mesh=world.mesh())
        optimizer = torch.optim.Adam(model.parameters(), foreach=False)
        with tracker.phase("forward"):
            loss = model(torch.ones(4, 512, device=world.device)).sum()
        with tracker.phase("backward"):
            loss.backward()
        with tracker.phase("optimizer"):
            optimizer.step()
        with tracker.phase("zero_grad"):
            optimizer.zero_grad()


@pytest.mark.ranks(2, devices="virtual")
def test_stock_fsdp_stays_inside_its_budget(world):
    train_one_step(world)


@pytest.mark.ranks(2, devices="virtual")
def test_record_stream_keeps_gradients_active(world):
    backend_stream = torch.Stream(world.device)

    def as_some_backends_do(output):
        output.record_stream(backend_stream)

    with pytest.raises(FindingError) as raised:
        train_one_step(world, after_reduce_scatter=as_some_backends_do)

    finding = raised.value.finding
    print(finding)
    assert finding.code == "over-budget"
    assert "after phase 'zero_grad'" in finding.message
    assert "6.0 MiB of gradients was freed, but record_stream" in finding.hint
    notes = {at.source: at.note for at in finding.locations}
    assert notes["output.record_stream(backend_stream)"] == "calls record_stream"
    assert notes["optimizer.zero_grad()"] == "frees tensors that a stream still holds"
