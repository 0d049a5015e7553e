"""What `rankwise exec` adds to the start of a process, beside the same process without it.

    python benchmarks/launchers.py [--rounds N]

The two take turns, and a figure is the median of the turns' differences. `benchmarks/sanitizer.py speed` has
what it adds to a training step.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time

# The plain processes run beneath `exec` too, and are unwatched on purpose.
EXEC = [sys.executable, "-m", "rankwise", "exec", "--ignore=nothing-checked", "--ignore=unwatched"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
RANK = "import torch.distributed as dist; dist.init_process_group('gloo'); dist.barrier()"
ALONE = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


def seconds(command, **variables):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", **variables}
    started = time.perf_counter()
    subprocess.run(command, env=environment, check=True, capture_output=True)
    return time.perf_counter() - started


def compare(title, plain, watched, rounds):
    turns = [(plain(), watched()) for _ in range(rounds + 1)][1:]
    added = statistics.median(after - before for before, after in turns)
    ratio = statistics.median(after / before for before, after in turns)
    alone = statistics.median(before for before, _ in turns)
    print(f"{title}: {alone:.3f} s, plus {added:.3f} s ({ratio:.2f}×)")


def beneath_exec(device, rounds):
    """An empty `RANKWISE_WATCH` would still be looked at, so the plain process does without the variable."""
    unwatched = ["env", "-u", "RANKWISE_WATCH"]
    for title, code in (("a child without torch", "pass"), (f"a rank's start on {device}", RANK)):
        command = [sys.executable, "-c", code]
        compare(
            title,
            lambda command=command: seconds([*unwatched, *command], **ALONE),
            lambda command=command: seconds(["env", *command], **ALONE),
            rounds,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--beneath", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.beneath:
        seconds([sys.executable, "-c", "import torch"])  # Until then, `exec` is choosing the device.
        beneath_exec(options.beneath, options.rounds)
        return
    for device in ("cpu", "virtual-cuda"):
        inner = [sys.executable, __file__, f"--rounds={options.rounds}", f"--beneath={device}"]
        subprocess.run([*EXEC, f"--device={device}", "--", *inner], check=True)
    job = [*TORCHRUN, "--nproc-per-node=2", "--no-python", sys.executable, "-c", RANK]
    compare(
        "a whole torchrun job of two ranks",
        lambda: seconds(job),
        lambda: seconds([*EXEC, "--device=cpu", "--", *job]),
        options.rounds,
    )


if __name__ == "__main__":
    main()
