"""`torch.compile` on the virtual device against the CPU, for a small GPT: about two minutes.

Each device compiles in a new process with an empty cache, apart from Inductor's precompiled header, which
both use. Times are processor times on one thread, and include the C++ compiler's.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import rankwise.virtual

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.compiled.gpt import GPT

STEPS = 30


def processor_time() -> float:
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def measure(device: str, fuse: bool) -> None:
    torch.set_num_threads(1)
    if device == "virtual":
        rankwise.virtual.install(fuse=fuse)
    torch.manual_seed(0)
    model = GPT(words=512, length=128, width=128, layers=2).to(device)
    tokens = torch.randint(512, (8, 129)).to(device)
    if fuse:  # What each process pays once: imports, the probe of vector instructions, and the header.
        torch.compile(torch.sin)(torch.ones(64, device=device))
    compiled, seconds = torch.compile(model), []
    for _ in range(1 + STEPS):
        model.zero_grad()
        started = processor_time()
        loss = compiled(tokens)
        loss.backward()
        seconds.append(processor_time() - started)
    print(json.dumps({"compiling": seconds[0], "step": min(seconds[1:]), "loss": loss.item()}))


def in_new_process(*arguments: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        command = [sys.executable, __file__, "--measure", *arguments]
        return json.loads(subprocess.check_output(command, env=environment))


def main(with_unfused: bool) -> None:
    cpu = in_new_process("cpu")
    print(f"cpu: compiling {cpu['compiling']:.1f} s, a step {cpu['step'] * 1000:.1f} ms")
    for variant in [["virtual"], ["virtual", "--unfused"]][: 1 + with_unfused]:
        ours = in_new_process(*variant)
        torch.testing.assert_close(ours["loss"], cpu["loss"], rtol=1e-4, atol=0)
        ratios = ", ".join(f"{name} {ours[name] / cpu[name]:.2f}×" for name in ("compiling", "step"))
        print(f"{' '.join(variant)}: {ratios}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--unfused", action="store_true", help="also measure the route without C++")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.measure:
        measure(given.measure, fuse=not given.unfused)
    else:
        main(given.unfused)
