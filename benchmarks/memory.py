"""What memory tracking costs beside MemTracker and the profiler, and how snapshot analysis scales.

    python benchmarks/memory.py [tracking] [snapshots] [--device virtual]

Times are CPU seconds of the whole process on one thread, the least of interleaved rounds. A tracked run
includes starting the tracker and reading its peak.
"""

import argparse
import contextlib
import gc
import os
import pickle
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 3


def large_model(torch, device):
    layer = torch.nn.TransformerEncoderLayer(768, 12, 3072, dropout=0.0, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)
    return model.to(device), torch.randn(4, 128, 768, device=device), 3


def small_model(torch, device):
    layers = [module for _ in range(20) for module in (torch.nn.Linear(16, 16), torch.nn.ReLU())]
    return torch.nn.Sequential(*layers).to(device), torch.randn(4, 16, device=device), 300


def observers(torch, model, optimizer):
    from torch.distributed._tools.mem_tracker import MemTracker

    from rankwise.memory import track

    @contextlib.contextmanager
    def nothing():
        yield lambda: None

    @contextlib.contextmanager
    def rankwise():
        with track("1TiB") as tracker:
            yield lambda: None
        assert tracker.peak_bytes > 0

    @contextlib.contextmanager
    def mem_tracker():
        tracker = MemTracker()
        tracker.track_external(model, optimizer)
        with tracker:
            yield tracker.reset_mod_stats
        assert tracker.get_tracker_snapshot("peak")

    @contextlib.contextmanager
    def profiler():
        """Recording only: turning its events into a peak would cost more again."""
        activities = [torch.profiler.ProfilerActivity.CPU]
        with torch.profiler.profile(activities=activities, profile_memory=True, with_stack=True):
            yield lambda: None

    return {"plain": nothing, "rankwise": rankwise, "MemTracker": mem_tracker, "profiler": profiler}


def train(model, optimizer, batch, steps, observer):
    gc.collect()
    began = time.process_time()
    with observer() as after_step:
        for _ in range(steps):
            model(batch).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            after_step()
    return (time.process_time() - began) / steps


def tracking(device):
    import torch

    import rankwise

    if device == "virtual":
        rankwise.virtual.install()
    torch.set_num_threads(1)
    for make in (large_model, small_model):
        model, batch, steps = make(torch, device)
        optimizer = torch.optim.Adam(model.parameters(), foreach=False)
        named = observers(torch, model, optimizer)
        best = dict.fromkeys(named, float("inf"))
        with rankwise.ignore("slack-budget"):
            train(model, optimizer, batch, 1, named["rankwise"])
            for _ in range(ROUNDS):
                for name, observer in named.items():
                    # The peers' cost for a step does not depend on the number of steps.
                    count = steps if name in ("plain", "rankwise") else max(1, steps // 15)
                    best[name] = min(best[name], train(model, optimizer, batch, count, observer))
        plain = best.pop("plain")
        ratios = ", ".join(f"{name} {seconds / plain:.2f}×" for name, seconds in best.items())
        print(f"{make.__name__} on {device}, {steps} steps of {plain * 1000:.1f} ms: {ratios}")


def write_snapshot(path, events):
    """As torch writes one: each event has its own list of 30 frames, whose dicts are shared."""
    chance = random.Random(0)
    frames = [{"filename": f"/src/file{n % 20}.py", "line": n + 1, "name": f"f{n}"} for n in range(400)]
    stacks = [chance.sample(frames, 30) for _ in range(300)]
    trace, live = [], []

    def add(action, address, size):
        stack = list(chance.choice(stacks))
        trace.append(
            {"action": action, "addr": address, "size": size, "time_us": len(trace) + 1, "frames": stack}
        )

    while len(trace) < events:
        if len(live) > chance.randrange(2000):
            block = live.pop(chance.randrange(len(live)))
            add("free_requested", *block)
            add("free_completed", *block)
        else:
            live.append((len(trace) << 24, chance.randrange(1, 2**24)))
            add("alloc", *live[-1])
    path.write_bytes(pickle.dumps({"segments": [], "device_traces": [trace]}))


def cost_of(*command):
    process = subprocess.Popen([sys.executable, *map(str, command)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = status
    assert status == 0, command
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def snapshots():
    just_load = (
        "import gc, os, pickle, sys; gc.disable(); s = pickle.load(open(sys.argv[1], 'rb')); os._exit(0)"
    )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "snapshot.pickle")
        for events in (100_000, 300_000, 1_000_000):
            # In a child, because a process's peak memory is handed down to those it starts.
            cost_of(__file__, "--write", path, events)
            seconds, mebibytes = cost_of("-m", "rankwise", "memory", path)
            load_seconds, load_mebibytes = cost_of("-c", just_load, path)
            each = f"{seconds / events * 1e6:.1f} µs and {mebibytes * 2**20 / events:.0f} B an event"
            ratios = f"{seconds / load_seconds:.1f}× and {mebibytes / load_mebibytes:.1f}× a bare pickle.load"
            print(f"{events:>9,} events: {seconds:.2f} s, {mebibytes:.0f} MiB ({each}; {ratios})")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=["snapshots", "tracking"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--write", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.write:
        write_snapshot(Path(options.write[0]), int(options.write[1]))
        return
    if "snapshots" in options.parts:
        snapshots()
    if "tracking" in options.parts:
        tracking(options.device)


if __name__ == "__main__":
    main()
