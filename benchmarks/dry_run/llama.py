"""Trains Llama 3 with FSDP2 and tensor parallelism, set up as in the runs whose peaks torchtitan published.

Parameters are gathered in bfloat16 and gradients reduced in float32, sequences have 8,192 tokens, and
checkpointing keeps attention and every second matrix product. The script knows nothing of dry runs.
"""

import argparse
import contextlib
import itertools
import os
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, parallel
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

LENGTH, VOCABULARY, HEAD, KEY_HEADS = 8192, 128_256, 128, 8


class Sizes(NamedTuple):
    width: int
    layers: int
    hidden: int


MODELS = {"8b": Sizes(4096, 32, 14336), "70b": Sizes(8192, 80, 28672)}


class RmsNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return self.normalised(x.float()).type_as(x) * self.weight

    def normalised(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.group = width // HEAD // KEY_HEADS
        self.wq = nn.Linear(width, width, bias=False)
        self.wk = nn.Linear(width, KEY_HEADS * HEAD, bias=False)
        self.wv = nn.Linear(width, KEY_HEADS * HEAD, bias=False)
        self.wo = nn.Linear(width, width, bias=False)

    def forward(self, x, rotation):
        query, key, value = (layer(x).unflatten(-1, (-1, HEAD)) for layer in (self.wq, self.wk, self.wv))
        query, key = rotated(query, rotation), rotated(key, rotation)
        key, value = key.repeat_interleave(self.group, 2), value.repeat_interleave(self.group, 2)
        heads = (tensor.transpose(1, 2) for tensor in (query, key, value))
        attended = F.scaled_dot_product_attention(*heads, is_causal=True)
        return self.wo(attended.transpose(1, 2).contiguous().flatten(2))


def rotated(x, rotation):
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * rotation).flatten(3).type_as(x)


class FeedForward(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.w1 = nn.Linear(width, hidden, bias=False)
        self.w2 = nn.Linear(hidden, width, bias=False)
        self.w3 = nn.Linear(width, hidden, bias=False)

    def forward(self, x):
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


class Layer(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.attention = Attention(sizes.width)
        self.feed_forward = FeedForward(sizes.width, sizes.hidden)
        self.attention_norm, self.ffn_norm = RmsNorm(sizes.width), RmsNorm(sizes.width)

    def forward(self, x, rotation):
        attended = x + self.attention(self.attention_norm(x), rotation)
        return attended + self.feed_forward(self.ffn_norm(attended))


class Llama(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.embeddings = nn.Embedding(VOCABULARY, sizes.width)
        self.layers = nn.ModuleList(Layer(sizes) for _ in range(sizes.layers))
        self.norm = RmsNorm(sizes.width)
        self.output = nn.Linear(sizes.width, VOCABULARY, bias=False)
        self.register_buffer("rotation", torch.empty(LENGTH, 1, HEAD // 2, dtype=torch.complex64))

    def forward(self, tokens):
        x = self.embeddings(tokens)
        for layer in self.layers:
            x = layer(x, self.rotation)
        x = self.norm(x)
        return self.output(x)


def selective_checkpointing():
    aten = torch.ops.aten
    always = (
        aten._scaled_dot_product_flash_attention.default,
        aten._scaled_dot_product_efficient_attention.default,
        aten._scaled_dot_product_cudnn_attention.default,
        torch.ops._c10d_functional.reduce_scatter_tensor.default,
    )
    products = {False: 0, True: 0}

    def policy(context, operator, *args, **kwargs):
        is_kept = operator in always
        if operator == aten.mm.default:
            products[context.is_recompute] += 1
            is_kept = products[context.is_recompute] % 2 == 1
        return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


def split_tensors(model, mesh):
    by_token, whole = Shard(1), Replicate()
    plan = {
        "embeddings": parallel.RowwiseParallel(input_layouts=whole, output_layouts=by_token),
        "norm": parallel.SequenceParallel(),
        "output": parallel.ColwiseParallel(input_layouts=by_token, use_local_output=False),
        "layers.*.*_norm": parallel.SequenceParallel(),
        "layers.*.attention": parallel.PrepareModuleInput(
            input_layouts=(by_token, None), desired_input_layouts=(whole, None)
        ),
        "layers.*.feed_forward": parallel.PrepareModuleInput(
            input_layouts=by_token, desired_input_layouts=whole
        ),
        "layers.*.*.w[qkv13]": parallel.ColwiseParallel(),
        "layers.*.*.w[o2]": parallel.RowwiseParallel(output_layouts=by_token),
    }
    parallel.parallelize_module(model, mesh, plan)


def build(options, device, mesh):
    with torch.device("meta"):
        model = Llama(MODELS[options.model])
    if options.tensor_parallel > 1:
        split_tensors(model, mesh["tp"])
    sharding = {"mesh": mesh["dp"], "mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}
    for number, layer in enumerate(model.layers):
        layer = checkpoint_wrapper(layer, context_fn=selective_checkpointing, preserve_rng_state=False)
        if options.compile:
            layer.compile(fullgraph=True)
        # The last layer is needed again at once.
        is_last = number == len(model.layers) - 1
        reshards = options.reshard == "always" or (options.reshard == "default" and not is_last)
        model.layers[number] = fully_shard(layer, reshard_after_forward=reshards, **sharding)
    fully_shard(model, reshard_after_forward=False, **sharding)
    model.to_empty(device=device)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.02)
    return model, torch.optim.AdamW(model.parameters(), 3e-4, foreach=True)


def compute_gradients(options, model, device):
    tokens = torch.randint(VOCABULARY, (options.batch, LENGTH + 1))
    inputs, labels = tokens[:, :-1].to(device), tokens[:, 1:].to(device)
    model.zero_grad()
    with parallel.loss_parallel() if options.tensor_parallel > 1 else contextlib.nullcontext():
        logits = model(inputs)
        loss = F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())
        del logits
        loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
    return loss


def make_mesh(options, kind):
    shape = (dist.get_world_size() // options.tensor_parallel, options.tensor_parallel)
    return init_device_mesh(kind, shape, mesh_dim_names=("dp", "tp"))


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="8b")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--tensor-parallel", type=int, default=1)
    parser.add_argument("--reshard", choices=["default", "always", "never"], default="default")
    parser.add_argument("--compile", action="store_true")
    return parser.parse_args(arguments)


def main(options):
    device = torch.device(torch.accelerator.current_accelerator().type, int(os.environ["LOCAL_RANK"]))
    torch.accelerator.set_device_index(device)
    dist.init_process_group()
    model, optimizer = build(options, device, make_mesh(options, device.type))
    for step in itertools.count(1):
        loss = compute_gradients(options, model, device)
        optimizer.step()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main(parse())
