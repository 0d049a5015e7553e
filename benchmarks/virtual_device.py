"""The virtual device against the CPU, in one process and on one thread.

Times are processor times, the least of interleaved rounds, so a busy machine moves them little.
"""

import functools
import os
import resource
import shlex
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch
from torch import nn

import rankwise.virtual
from rankwise.support.cache import CACHE_VARIABLE
from rankwise.virtual.library import build_library

STEPS = 10_000
BUILD_ROUNDS = 3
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


def seconds_in_children(step: Step) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    step()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def build_with_an_empty_cache() -> None:
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, {CACHE_VARIABLE: cache}):
        build_library.cache_clear()
        build_library()
    build_library.cache_clear()


def parse_backend_header() -> None:
    """What any process-group backend in C++ pays before its own first line."""
    compiler = shlex.split(os.environ.get("CXX", "")) or ["g++"]
    include = Path(torch.__file__).parent / "include"
    command = [*compiler, "-std=c++20", "-fsyntax-only", "-isystem", str(include), "-xc++", "-"]
    subprocess.run(command, input=b"#include <torch/csrc/distributed/c10d/Backend.hpp>", check=True)


def first_build(rounds: int) -> None:
    steps = (build_with_an_empty_cache, parse_backend_header)
    times = [[seconds_in_children(step) for step in steps] for _ in range(rounds)]
    ours, floor = map(min, zip(*times, strict=True))
    print(
        f"the first build: {ours:.1f} s, {ours / floor:.2f}× the {floor:.1f} s to parse torch's Backend.hpp"
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    rankwise.virtual.install()
    compare("adding 16 numbers", small_operator, repeats=2000, rounds=50)
    compare("Transformer step, width 256", transformer_step, repeats=1, rounds=12)
    memory_growth()
    first_build(BUILD_ROUNDS)
