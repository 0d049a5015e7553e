"""Tensor parallelism: each rank has the whole batch, and some of the heads and hidden units of each block."""

import pytest
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from examples.transformer import WIDTH, blocks_of, make_model, make_optimizer, train


# Where the backend lacks what `requires` names, the test is skipped, with that as its reason.
@pytest.mark.ranks(2, requires=["functional_collectives"])
@pytest.mark.same_as(ranks=1)
def test_tensor_parallel_matches_one_process(world):
    model, mesh = make_model().to(world.device), world.mesh(tp=world.size)
    plan = {name: ColwiseParallel() for name in ("query", "key", "value", "up")}
    plan |= {name: RowwiseParallel() for name in ("out", "down")}
    for block in blocks_of(model):
        parallelize_module(block, mesh, plan)
        assert block.query.weight.to_local().shape == (WIDTH // world.size, WIDTH)

    # One batched update cannot mix DTensors with plain tensors.
    train(model, make_optimizer(model, foreach=False), world.device)
