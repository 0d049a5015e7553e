"""Trains a model that is small enough to run for real, in the way that its argument names."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

WIDTH, HEAD, EXPERTS = 256, 32, 4


class Mlp(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))


class Experts(nn.Module):
    """Each rank has some of them, and the tokens travel. A bias makes the real routing even."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS)
        self.own = nn.ModuleList(Mlp() for _ in range(EXPERTS // dist.get_world_size()))

    def forward(self, x):
        from torch.distributed.nn.functional import all_to_all_single

        tokens, size = x.flatten(0, 1), dist.get_world_size()
        bias = F.one_hot(torch.arange(len(tokens), device=x.device) % EXPERTS, EXPERTS) * 100
        weights, picked = (self.router(tokens) + bias).softmax(-1).topk(1)
        order, counts = picked.flatten().argsort(), picked.flatten().bincount(minlength=EXPERTS)
        theirs = torch.empty_like(counts)
        dist.all_to_all_single(theirs, counts)
        sent, received = (each.view(size, -1).sum(1).tolist() for each in (counts, theirs))
        arrived = all_to_all_single(x.new_empty(sum(received), WIDTH), tokens[order], received, sent)
        pieces = arrived.split(theirs.tolist())
        done = torch.cat([self.own[at % len(self.own)](piece) for at, piece in enumerate(pieces)])
        back = all_to_all_single(torch.empty_like(tokens), done, sent, received)
        return (back[order.argsort()] * weights).view_as(x)


class Block(nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(WIDTH), mlp()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (-1, 3, HEAD)).permute(3, 0, 2, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def parallelise(way, model, device):
    """Returns what makes one step's gradients from a batch."""
    if way == "pipeline":
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B

        rank, size = dist.get_rank(), dist.get_world_size()
        schedule = Schedule1F1B(PipelineStage(model, rank, size, device), 4, loss_fn=F.mse_loss)
        return lambda batch: schedule.step(batch) if rank == 0 else schedule.step(target=batch)
    if way == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif way in ("fsdp", "offload"):
        for module in (*model, model):
            fully_shard(module, offload_policy=CPUOffloadPolicy() if way == "offload" else OffloadPolicy())
    elif way == "tensor":
        plan = {"*.qkv": ColwiseParallel(), "*.out": RowwiseParallel()}
        plan |= {"*.mlp.0": ColwiseParallel(), "*.mlp.2": RowwiseParallel()}
        parallelize_module(model, init_device_mesh(device.type, (dist.get_world_size(),)), plan)
    return lambda batch: model(batch).square().mean().backward()


def main(way):
    torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    device = torch.device(torch.accelerator.current_accelerator().type, int(os.environ["LOCAL_RANK"]))
    dist.init_process_group()
    torch.manual_seed(0)
    model = nn.Sequential(*(Block(Experts if way == "experts" else Mlp) for _ in range(2)))
    if way != "offload":
        model.to(device)
    make_gradients = parallelise(way, model, device)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=way != "tensor")
    for _ in range(2):
        make_gradients(torch.randn(4, 128, WIDTH).to(device))
        optimizer.step()
        optimizer.zero_grad()
    print("peak", torch.accelerator.max_memory_allocated())
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
