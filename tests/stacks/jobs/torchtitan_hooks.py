"""Adds three chores to each step of torchtitan's pipelined Llama. FAULTS names those to do wrongly."""

import dataclasses
import os

import torch
import torch.distributed as dist
from torchtitan.protocols.train_spec import get_train_spec, register_train_spec

FAULTS = os.environ["FAULTS"].split()
llama = get_train_spec("llama3")


def count_lengths(replicas):
    longest = 8192 - (replicas.get_local_rank() if "shape-mismatch" in FAULTS else 0)
    counts = torch.zeros(longest, device="cuda")
    dist.all_reduce(counts, group=replicas.get_group())  # planted: shape-mismatch


def measure_aside(gradient):
    side = torch.cuda.Stream()
    if "stream-race" not in FAULTS:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        gradient.abs().max()  # planted: stream-race
    torch.cuda.current_stream().wait_stream(side)


def tie_embeddings(gradient, stages):
    """The first of two stages has the embeddings, and the second has the output layer."""
    group, other = stages.get_group(), 1 - stages.get_local_rank()
    theirs = torch.empty_like(gradient)
    if other == 1 or "deadlock" in FAULTS:
        dist.send(gradient, group=group, group_dst=other)  # planted: deadlock
        dist.recv(theirs, group=group, group_src=other)
    else:
        dist.recv(theirs, group=group, group_src=other)
        dist.send(gradient, group=group, group_dst=other)
    gradient += theirs


def build_optimizers(parts, config, dims, *others):
    def before_step(*_):
        gradient = (parts[0].tok_embeddings or parts[0].output).weight.grad.to_local()
        count_lengths(dims.get_mesh("fsdp"))
        measure_aside(gradient)
        tie_embeddings(gradient, dims.get_mesh("pp"))

    optimizers = llama.build_optimizers_fn(parts, config, dims, *others)
    optimizers.optimizers[0].register_step_pre_hook(before_step)
    return optimizers


register_train_spec("hooked_llama3", dataclasses.replace(llama, build_optimizers_fn=build_optimizers))
