"""Calls that fit each other and carry different things."""

import torch
import torch.distributed as dist
from torch import nn

from tests.sanitize.programs import BOTH, correct, faulty


@faulty("order-mismatch", devices=BOTH, says="'loss' meets 'recall'")
def test_dict_keys(world, fixed):
    names = ["loss", "recall", "f1"] if fixed or world.rank == 0 else ["recall", "f1", "loss"]
    metrics = {name: torch.ones((), device=world.device) for name in names}
    for name in metrics:
        dist.all_reduce(metrics[name])  # fault


@faulty("order-mismatch")
def test_dict_values(world, fixed):
    metrics = {name: torch.ones(1) for name in ("ab" if fixed or world.rank else "ba")}
    for value in metrics.values():
        dist.broadcast(value, 0)  # fault


@faulty("order-mismatch")
def test_numbers_passed_through_a_helper(world, fixed):
    def mean(value):
        total = torch.tensor(value)
        dist.all_reduce(total)  # fault
        return total.item() / 2

    metrics = dict.fromkeys("ab" if fixed or world.rank else "ba", 1.0)
    return {name: mean(value) for name, value in metrics.items()}


@faulty("order-mismatch", says="'b', 'a'")
def test_values_packed_into_one_tensor(world, fixed):
    metrics = {name: torch.ones(()) for name in ("ab" if fixed or world.rank else "ba")}
    packed = torch.stack([metrics[name] for name in metrics])
    dist.all_reduce(packed)  # fault
    return packed


@faulty("order-mismatch", says="loss meets accuracy", severity="warning")
def test_variables_in_two_branches(world, fixed):
    loss, accuracy = torch.ones(1), torch.ones(1)
    if fixed or world.rank == 0:
        dist.all_reduce(loss)  # fault
        dist.all_reduce(accuracy)
    else:
        dist.all_reduce(accuracy)
        dist.all_reduce(loss)


@faulty("order-mismatch", says="item 0 meets item 1")
def test_buckets_that_fill_in_another_order(world, fixed):
    buckets = [torch.ones(4), torch.ones(4)]
    ready = [0, 1] if fixed or world.rank == 0 else [1, 0]
    for work in [dist.all_reduce(buckets[index], async_op=True) for index in ready]:  # fault
        work.wait()


@faulty("order-mismatch", says="the gradient of 1.weight", severity="warning")
def test_skipping_the_gradients_of_unused_experts(world, fixed):
    _built_on_one_rank = [nn.Linear(2, 2) for _ in range(world.rank)]
    experts = nn.ModuleList(nn.Linear(2, 2, bias=False) for _ in range(2))
    experts[0 if fixed else world.rank](torch.ones(2)).sum().backward()
    for parameter in experts.parameters():
        if parameter.grad is not None:
            dist.all_reduce(parameter.grad)  # fault


@faulty("order-mismatch", says="the gradient of ModuleList.1.weight")
def test_gradient_hooks_that_fire_in_another_order(world, fixed):
    layers = nn.ModuleList(nn.Linear(2, 2, bias=False) for _ in range(2))
    for parameter in layers.parameters():
        parameter.register_post_accumulate_grad_hook(lambda p: dist.all_reduce(p.grad))  # fault
    first, second = layers if fixed or world.rank == 0 else reversed(layers)
    second(first(torch.ones(2))).sum().backward()


@faulty("order-mismatch", says="send and receive")
def test_a_state_dict_sent_in_another_order(world, fixed):
    state = {name: torch.ones(2) for name in ("kv" if fixed or world.rank else "vk")}
    for name in state:
        if world.rank == 0:
            dist.send(state[name], 1)  # fault
        else:
            dist.recv(state[name], 0)


@faulty("order-mismatch", severity="warning", says="'f1' on rank 1")
def test_different_keys_are_summed(world, fixed):
    metrics = {"f1" if world.rank and not fixed else "loss": torch.ones(1)}
    for name in metrics:
        dist.all_reduce(metrics[name])  # fault


@correct()
def test_names_that_rightly_differ(world):
    rank, other = world.rank, 1 - world.rank
    real, zeros = torch.ones(2), torch.zeros(2)
    for step in range(4):
        if step % 2 == rank:
            dist.all_reduce(real)
        else:
            dist.all_reduce(zeros)
    if rank == 0:
        dist.broadcast(real, 0)
        dist.broadcast(zeros, 1)
    else:
        dist.broadcast(zeros, 0)
        dist.broadcast(real, 1)
    shards = {f"shard{rank}": torch.ones(2)}
    for name in shards:
        dist.all_reduce(shards[name])
    scores = dict.fromkeys("ab" if rank else "ba", 1.0)
    packed = torch.tensor([scores[name] for name in sorted(scores)])
    dist.all_reduce(packed)
    total = torch.tensor(list(scores.values())).sum()
    dist.all_reduce(total)
    real += packed + total
    samples = torch.ones(2, 2)
    for index in (rank, other):
        dist.all_gather([real, zeros], samples[index])

    def train(model, batch):
        model.weight.grad = batch.clone()
        dist.all_reduce(model.weight.grad)

    model, batches = nn.LayerNorm(2), {"text": real, "code": zeros}
    for task in sorted(batches, reverse=rank == 1):
        train(model, batches[task])


@correct()
def test_a_halo_exchange_sends_left_into_right(world):
    edges = {"left": torch.ones(2), "right": torch.ones(2)}
    for turn in range(2):
        for side in ("left", "right") if turn == world.rank else ("right", "left"):
            if turn == world.rank:
                dist.send(edges[side], 1 - world.rank)
            else:
                dist.recv(edges[side], 1 - world.rank)
