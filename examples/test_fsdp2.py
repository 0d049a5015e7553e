"""FSDP2: each rank has a part of each batch, and a shard of each weight."""

import pytest
from torch.distributed.fsdp import fully_shard

from examples.transformer import blocks_of, make_model, make_optimizer, train


@pytest.mark.ranks(2)
@pytest.mark.same_as(ranks=1)
@pytest.mark.parametrize("reshard_after_forward", [True, False])
def test_fsdp2_matches_one_process(world, reshard_after_forward):
    model, mesh = make_model(), world.mesh()
    for module in [*blocks_of(model), model]:
        fully_shard(module, mesh=mesh, reshard_after_forward=reshard_after_forward)

    train(model, make_optimizer(model), world.device, part=world.rank, parts=world.size)

    shards = model.state_dict()
    assert all(shard.to_local().numel() * world.size == shard.numel() for shard in shards.values())
