"""Pipelining: each rank has some of the layers, and microbatches flow through them."""

import pytest
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from examples.transformer import (
    STEPS,
    assert_same_weights,
    batch,
    loss_of,
    make_model,
    make_optimizer,
    train_in_one_process,
)


# With a range, the test takes as many ranks as there are devices, within these limits.
@pytest.mark.ranks(min=2, max=3)
@pytest.mark.parametrize("schedule_type", [ScheduleGPipe, Schedule1F1B])
def test_pipeline_matches_one_process(world, schedule_type):
    model = make_model()
    count = len(model) // world.size
    layers = model[world.rank * count : (world.rank + 1) * count].to(world.device)
    stage = PipelineStage(layers, world.rank, world.size, world.device)
    schedule = schedule_type(stage, n_microbatches=4, loss_fn=loss_of)
    optimizer = make_optimizer(layers)

    for step in range(STEPS):
        inputs, targets = batch(step, world.device)
        optimizer.zero_grad()
        if stage.is_first:
            schedule.step(inputs)
        elif stage.is_last:
            schedule.step(target=targets)
        else:
            schedule.step()
        optimizer.step()

    mine, expected = layers.state_dict(), train_in_one_process()
    assert_same_weights(mine, {name: expected[name] for name in mine})
