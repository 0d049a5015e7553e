"""What the sanitizer costs on a real GPU, where the host's time is the whole cost of small work.

    python benchmarks/gpu/host_time.py [DEVICE]

One rank runs with the sanitizer and without it in turn. A figure is the median of the rounds.
"""

import statistics
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

from rankwise.config.settings import Settings
from rankwise.session.device_choice import find
from rankwise.session.drivers.spawn import returned_values, run_on_fresh_ranks
from rankwise.session.job import Job
from rankwise.session.rank.function import FunctionTask

ROUNDS = 3


def seconds_of(action, repeats):
    times = []
    for _ in range(6):
        began = time.perf_counter()
        for _ in range(repeats):
            action()
        torch.accelerator.synchronize()
        times.append((time.perf_counter() - began) / repeats)
    return statistics.median(times[1:])


def ddp_step(device, width, tokens):
    layers = [nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True) for _ in range(4)]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers).to(device))
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(8, tokens, width, device=device)

    def step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def measure(world):
    small = torch.zeros(8, device=world.device)
    return {
        "a small all_reduce": seconds_of(lambda: dist.all_reduce(small), 300),
        "adding 8 numbers": seconds_of(lambda: small + small, 1000),
        "a DDP step, width 128": seconds_of(ddp_step(world.device, 128, 64), 10),
        "a DDP step, width 1024": seconds_of(ddp_step(world.device, 1024, 512), 3),
    }


def main(name="cuda"):
    rounds = {False: [], True: []}
    for _ in range(ROUNDS):
        for sanitize, measured in rounds.items():
            job = Job(FunctionTask.of(measure), find(name, Settings()), 1, sanitize=sanitize)
            measured += returned_values(run_on_fresh_ranks(job))
    for work in rounds[False][0]:
        plain, checked = (statistics.median(one[work] for one in measured) for measured in rounds.values())
        print(f"{work}: {plain * 1e6:.1f} µs without the sanitizer, and {checked / plain:.2f}× with it")


if __name__ == "__main__":
    main(*sys.argv[1:])
