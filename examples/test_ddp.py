"""Data parallelism: each rank has the whole model and a part of each batch."""

import pytest
from torch.nn.parallel import DistributedDataParallel

from examples.transformer import make_model, make_optimizer, train


# The test runs twice, in 2 and in 4 processes. `world` tells each its rank and its device.
@pytest.mark.ranks([2, 4])
# It also runs in one process, and every output, gradient and update must be the same as there.
@pytest.mark.same_as(ranks=1)
def test_ddp_matches_one_process(world):
    replica = DistributedDataParallel(make_model().to(world.device))

    train(replica, make_optimizer(replica), world.device, part=world.rank, parts=world.size)
