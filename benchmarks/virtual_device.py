"""The virtual device against the CPU, in one process and on one thread.

Times are processor times, the least of interleaved rounds, so a busy machine moves them little.
"""

import functools
import os
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

import rankwise.virtual

STEPS = 10_000
VARIANTS = {"cpu": ("cpu", True), "checker off": ("virtual", False), "checker on": ("virtual", True)}

Step = Callable[[], object]


def small_operator(device: str) -> Step:
    values = torch.ones(16, device=device)
    return lambda: values + values


def transformer_step(device: str) -> Step:
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    model = nn.TransformerEncoder(layer, 2).to(device)
    return functools.partial(
        train, model, torch.optim.AdamW(model.parameters()), torch.randn(8, 64, 256).to(device)
    )


def train(model: nn.Module, optimizer: torch.optim.Optimizer, inputs: torch.Tensor) -> None:
    optimizer.zero_grad()
    model(inputs).square().mean().backward()
    optimizer.step()


def compare(title: str, make: Callable[[str], Step], *, repeats: int, rounds: int) -> None:
    steps = {device: make(device) for device in ("cpu", "virtual")}
    best = dict.fromkeys(VARIANTS, float("inf"))
    for _ in range(rounds):
        for name, (device, check) in VARIANTS.items():
            rankwise.virtual.install(check=check)
            step, started = steps[device], time.process_time()
            for _ in range(repeats):
                step()
            best[name] = min(best[name], (time.process_time() - started) / repeats)
    on_cpu = best.pop("cpu")
    ratios = ", ".join(f"{seconds / on_cpu:.2f}× with the {name}" for name, seconds in best.items())
    print(f"{title}: {on_cpu * 1e6:,.1f} µs on the CPU; {ratios}")


def resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def memory_growth() -> None:
    """The worst case for the checker: a new stream in each step, and a host that never waits."""
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1)).to("virtual")
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    main, resident = torch.accelerator.current_stream(), []
    for step in range(1, STEPS + 1):
        with torch.Stream("virtual") as side:
            inputs = torch.randn(8, 32).pin_memory().to("virtual", non_blocking=True)
        main.wait_stream(side)
        inputs.record_stream(main)
        train(model, optimizer, inputs)
        if step in (STEPS // 10, STEPS):
            resident.append(resident_mib())
    print(
        f"resident memory from step {STEPS // 10:,} to step {STEPS:,}: {resident[1] - resident[0]:+.2f} MiB"
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    rankwise.virtual.install()
    compare("adding 16 numbers", small_operator, repeats=2000, rounds=50)
    compare("Transformer step, width 256", transformer_step, repeats=1, rounds=12)
    memory_growth()
