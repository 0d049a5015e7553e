"""Seeded training programs in every parallel layout, each of which can be given one fault."""

import contextlib
import random
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

from tests.compare.programs import SumForward

LAYOUTS = (
    "ddp",
    "fsdp1",
    "fsdp1-original",
    "fsdp2",
    "hsdp",
    "context",
    "tensor",
    "fsdp2-tensor",
    "by-hand",
    "ddp-by-hand",
    "experts",
    "pipeline",
)
FAULTS = {
    "weights": "init",
    "samples": "input",
    "output": "forward",
    "nan": "forward",
    "loss": "gradient",
    "gradient": "gradient",
    "rate": "update",
    "skipped": "update",
}
"""Each with the phase in which it first shows."""

VOCABULARY, BATCH, LENGTH, EXPERTS, STEPS = 24, 16, 8, 4, 3
_meshes = {}


class _SumBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values, group):
        ctx.group = group
        return values.clone()

    @staticmethod
    def backward(ctx, gradient):
        dist.all_reduce(total := gradient.clone(), group=ctx.group)
        return total, None


class Feed(nn.Module):
    def __init__(self, width, activation):
        super().__init__()
        self.up, self.act = nn.Linear(width, 2 * width), getattr(nn, activation)()
        self.down = nn.Linear(2 * width, width, bias=False)

    def forward(self, hidden):
        return self.down(self.act(self.up(hidden)))


class Block(nn.Module):
    def __init__(self, program):
        super().__init__()
        self.norm = nn.LayerNorm(program.width)
        count = EXPERTS if program.layout == "experts" else 1
        self.feeds = nn.ModuleList(Feed(program.width, program.activation) for _ in range(count))
        self.turns, self.count = range(count), count
        self.group = None
        self.checkpoints = program.checkpoints

    def forward(self, hidden):
        normed = self.norm(hidden)
        if self.group is not None:
            normed = _SumBackward.apply(normed, self.group)
        change = torch.zeros_like(hidden)
        for turn, feed in zip(self.turns, self.feeds, strict=True):
            own = normed[:, turn :: self.count]
            fed = checkpoint(feed, own, use_reentrant=False) if self.checkpoints else feed(own)
            change[:, turn :: self.count] = fed
        return hidden + (change if self.group is None else SumForward.apply(change, self.group))


@dataclass(frozen=True)
class Program:
    seed: int
    layout: str
    dtype: str
    width: int
    blocks: int
    activation: str
    optimizer: str
    microbatches: int
    is_strided: bool
    checkpoints: bool
    fault: str = ""

    @classmethod
    def draw(cls, seed, layout, dtype):
        choose = random.Random(f"{seed} {layout} {dtype}").choice
        return cls(
            seed,
            layout,
            dtype,
            width=choose([8, 12, 32]),
            blocks=choose([2, 3]),
            activation=choose(["GELU", "ReLU", "Tanh"]),
            optimizer=choose(["SGD", "AdamW"]),
            microbatches=choose([1, 2]),
            is_strided=choose([False, True]),
            checkpoints=choose([False, True]),
        )

    def __call__(self, world):
        torch.manual_seed(self.seed)
        blocks = [Block(self) for _ in range(self.blocks)]
        head = nn.Linear(self.width, VOCABULARY)
        model = nn.Sequential(nn.Embedding(VOCABULARY, self.width), *blocks, nn.LayerNorm(self.width), head)
        model.to(world.device)
        batches = torch.randint(VOCABULARY, (STEPS, 2, BATCH, LENGTH)).to(world.device)
        if self.fault == "weights":
            blocks[1].feeds[0].up.weight.data[0] += 0.5
        run = _Run(self, world, model)
        if self.fault in ("output", "nan"):
            factor = 1.5 if self.fault == "output" else float("nan")
            blocks[1].norm.register_forward_hook(lambda _module, _inputs, output: output * factor)
        optimizer = getattr(torch.optim, self.optimizer)(run.model.parameters(), lr=0.02, foreach=False)
        for step, (tokens, labels) in enumerate(batches):
            if self.fault == "samples":
                tokens = torch.cat([tokens[: BATCH // 2]] * 2)
            run.backward(tokens, labels)
            if self.fault == "gradient" and world.rank == 0:
                gradient = next(p.grad for p in run.model.parameters() if p.grad is not None)
                (gradient.to_local() if isinstance(gradient, DTensor) else gradient).mul_(3)
            if self.fault == "rate" and step == 1:
                optimizer.param_groups[0]["lr"] *= 0.9
            before = [p.detach().clone() for p in run.model.parameters()] if self.fault == "skipped" else []
            optimizer.step()
            with torch.no_grad():
                for parameter, values in zip(run.model.parameters(), before, strict=False):
                    parameter.copy_(values)
            optimizer.zero_grad()


class _Run:
    """The model, laid out over the ranks."""

    def __init__(self, program, world, model):
        self.program, self.world, self.model = program, world, model
        self.part, self.parts, self.schedule, self.mean_over = 0, 1, None, None
        if world.size > 1:
            self._lay_out(program.layout, [module for module in model if isinstance(module, Block)])

    def _lay_out(self, layout, blocks):
        world = self.world
        data = {"tensor": 1, "by-hand": 1, "experts": 1, "pipeline": 1}.get(layout, world.size)
        if layout in ("hsdp", "fsdp2-tensor", "ddp-by-hand"):
            data = 2
        if data not in _meshes:
            _meshes[data] = world.mesh(data=data, model=world.size // data)
        mesh = _meshes[data]
        self.part, self.parts = (
            (world.rank, world.size) if layout == "hsdp" else (mesh["data"].get_local_rank(), data)
        )
        for block in blocks:
            _split(block, layout, mesh["model"])
        if layout in ("fsdp2", "hsdp", "fsdp2-tensor"):
            for module in [*blocks, self.model]:
                fully_shard(module, mesh=mesh if layout == "hsdp" else mesh["data"])
        elif layout.startswith("fsdp1"):
            options = {"device_id": world.device, "use_orig_params": layout.endswith("original")}
            self.model[1] = FullyShardedDataParallel(self.model[1], **options)
            self.model = FullyShardedDataParallel(self.model, **options)
        elif layout in ("ddp", "context"):
            self.model = nn.parallel.DistributedDataParallel(self.model)
        elif layout == "ddp-by-hand":
            self.mean_over = mesh["data"].get_group()
        elif layout == "pipeline":
            ends = [len(self.model) * rank // world.size for rank in range(world.size + 1)]
            self.model = nn.Sequential(*self.model[ends[world.rank] : ends[world.rank + 1]])
            stage = PipelineStage(self.model, world.rank, world.size, world.device)
            self.schedule = Schedule1F1B(stage, 4, loss_fn=self._loss)

    def _loss(self, logits, labels):
        loss = F.cross_entropy(logits.float().flatten(0, 1), labels.flatten())
        return loss * 2 if self.program.fault == "loss" else loss

    def _autocast(self):
        if self.program.dtype == "float32":
            return contextlib.nullcontext()
        return torch.autocast(self.world.device.type, dtype=torch.bfloat16, cache_enabled=False)

    def backward(self, tokens, labels):
        program, world = self.program, self.world
        if self.schedule is not None:
            with self._autocast():
                inputs = [tokens] if world.rank == 0 else []
                self.schedule.step(*inputs, target=labels if world.rank == world.size - 1 else None)
            return
        count = program.microbatches if world.size > 1 else 1
        for inputs, targets in zip(
            self._own(tokens).chunk(count), self._own(labels).chunk(count), strict=True
        ):
            with self._autocast():
                logits = self.model(inputs)
            (self._loss(logits, targets) / count).backward()
        for parameter in self.model.parameters() if self.mean_over else ():
            dist.all_reduce(parameter.grad, group=self.mean_over)
            parameter.grad /= self.parts

    def _own(self, batch):
        axis = int(self.program.layout == "context")
        if self.program.is_strided:
            return batch.movedim(axis, 0)[self.part :: self.parts].movedim(0, axis)
        return batch.chunk(self.parts, axis)[self.part]


def _split(block, layout, mesh):
    rank, size, feed = mesh.get_local_rank(), mesh.size(), block.feeds[0]
    if layout.endswith("tensor"):
        parallelize_module(feed, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    elif layout.endswith("by-hand"):
        block.group = mesh.get_group()
        for module, name, axis in ((feed.up, "weight", 0), (feed.up, "bias", 0), (feed.down, "weight", 1)):
            setattr(
                module, name, nn.Parameter(getattr(module, name).detach().chunk(size, axis)[rank].clone())
            )
    elif layout == "experts":
        block.group = mesh.get_group()
        block.turns = range(rank * EXPERTS // size, (rank + 1) * EXPERTS // size)
        block.feeds = nn.ModuleList(block.feeds[turn] for turn in block.turns)
