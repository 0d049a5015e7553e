"""Data parallelism: each rank has the whole model and a part of each batch."""

import pytest
from torch.nn.parallel import DistributedDataParallel

from examples.transformer import assert_same_weights, make_model, make_optimizer, train, train_in_one_process


# The test runs twice, in 2 and in 4 processes. `world` tells each its rank and its device.
@pytest.mark.ranks([2, 4])
def test_ddp_matches_one_process(world):
    model = make_model().to(world.device)
    replica = DistributedDataParallel(model)

    train(replica, make_optimizer(replica), world.device, part=world.rank, parts=world.size)

    # Every rank checks its own copy, and the test passes only if all of them do.
    assert_same_weights(model.state_dict(), train_in_one_process())
