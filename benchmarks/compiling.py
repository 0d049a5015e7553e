"""`torch.compile` on the virtual device against the CPU, for a small GPT: about a minute.

The cache starts empty. Times are processor times on one thread, and include the C++ compiler's. A step's is
the least of interleaved rounds.
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

import rankwise.virtual

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.compiled.gpt import GPT

ROUNDS = 20
VARIANTS = {"virtual": ("virtual", True), "cpu": ("cpu", True), "virtual without fusion": ("virtual", False)}

Step = Callable[[], torch.Tensor]


def seconds_of(step: Step) -> float:
    def now() -> float:
        times = os.times()
        return time.process_time() + times.children_user + times.children_system

    started = now()
    step()
    return now() - started


def warm_up(device: str) -> None:
    """What a process pays once: imports, patterns, the probe of vector instructions, and torch's headers."""
    matrix = torch.ones(32, 32, device=device, requires_grad=True)
    torch.compile(lambda given: (given @ given).sin().sum())(matrix).backward()


def training_step(device: str, fuses: bool) -> Step:
    torch.manual_seed(0)
    model = GPT(words=512, length=128, width=128, layers=2).to(device)
    tokens = torch.randint(512, (8, 129)).to(device)
    compiled = torch.compile(model, options={"fallback_by_default": not fuses})

    def step() -> torch.Tensor:
        model.zero_grad()
        loss = compiled(tokens)
        loss.backward()
        return loss.detach().cpu()

    return step


def main() -> None:
    for device in ("virtual", "cpu"):
        warm_up(device)
    steps = {name: training_step(*variant) for name, variant in VARIANTS.items()}
    first = {name: seconds_of(step) for name, step in steps.items()}
    later = dict.fromkeys(steps, float("inf"))
    for _ in range(ROUNDS):
        for name, step in steps.items():
            step()  # The heap is then as this variant leaves it, as in a training loop.
            later[name] = min(later[name], seconds_of(step))
    on_cpu = steps.pop("cpu")
    print(f"cpu: compiling {first['cpu']:.1f} s, a step {later['cpu'] * 1000:.1f} ms")
    for name, step in steps.items():
        torch.testing.assert_close(step(), on_cpu())
        print(
            f"{name}: compiling {first[name] / first['cpu']:.2f}×, a step {later[name] / later['cpu']:.2f}×"
        )


if __name__ == "__main__":
    torch.set_num_threads(1)
    rankwise.virtual.install()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        main()
