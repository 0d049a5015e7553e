"""Pipelining: each rank has some of the layers, and microbatches flow through them."""

import pytest
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from examples.transformer import STEPS, batch, loss_of, make_model, make_optimizer


# With a range, the test takes as many ranks as there are devices, within these limits.
@pytest.mark.ranks(min=2, max=3)
@pytest.mark.same_as(ranks=1)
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
        # In one process, the only stage is both the first and the last.
        stage_inputs = [inputs] if stage.is_first else []
        schedule.step(*stage_inputs, target=targets if stage.is_last else None)
        optimizer.step()
