"""A checkpoint round trip: save in the background, resume in a new model, and end as if never stopped."""

import copy

import pytest
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

from examples.transformer import STEPS, blocks_of, make_model, make_optimizer, train
from rankwise.staging import Stager


def make_sharded(world, seed):
    model, mesh = make_model(seed), world.mesh()
    for module in [*blocks_of(model), model]:
        fully_shard(module, mesh=mesh)
    return model, make_optimizer(model)


def state_of(model, optimizer):
    model_state, optimizer_state = get_state_dict(model, optimizer)
    return {"model": model_state, "optimizer": optimizer_state}


def train_without_a_checkpoint(device):
    """The reference goes back to a copy in memory. It is not sharded, and it saves nothing."""
    model = make_model().to(device)
    optimizer = make_optimizer(model)
    train(model, optimizer, device, range(1))
    model_copy, optimizer_copy = copy.deepcopy((model, optimizer))
    train(model, optimizer, device, range(1, STEPS))
    train(model_copy, optimizer_copy, device, range(1, STEPS))


@pytest.mark.ranks(2)
@pytest.mark.same_as(ranks=1)
def test_resumed_training_matches_one_process(world):
    if world.size == 1:
        train_without_a_checkpoint(world.device)
        return

    def run(model, optimizer, steps):
        train(model, optimizer, world.device, steps, part=world.rank, parts=world.size)

    folder = world.tmp_path / "checkpoint"  # All ranks see the same world.tmp_path.
    # The save communicates from a thread, so it must not share a group with training.
    group = dist.new_group(backend="gloo")

    model, optimizer = make_sharded(world, seed=0)
    run(model, optimizer, range(1))
    with Stager() as stager:
        state = state_of(model, optimizer)
        saving = dcp.async_save(state, checkpoint_id=folder, async_stager=stager, process_group=group)
        run(model, optimizer, range(1, STEPS))  # These steps must not leak into the checkpoint.
        saving.result()

    model, optimizer = make_sharded(world, seed=1)
    state = state_of(model, optimizer)
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    run(model, optimizer, range(1, STEPS))
