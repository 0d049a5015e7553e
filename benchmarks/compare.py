"""`rankwise compare` against the two plain runs that it stands for, under torchrun. It needs transformers.

`distilgpt2` downloads that model. `growth` takes a small GPT-2 and one ten times as large.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

RANKS, STEPS, BATCH, LENGTH = 2, 3, 4, 128
MIB = 2**20


class Cost(NamedTuple):
    seconds: float
    processor_seconds: float
    rank_bytes: int
    """The highest peak of resident memory among the ranks."""


def train(model_name: str, folder: str) -> None:
    import torch
    import torch.distributed as dist
    from transformers import GPT2Config, GPT2LMHeadModel

    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    if model_name.isdecimal():
        model = GPT2LMHeadModel(
            GPT2Config(vocab_size=256, n_positions=LENGTH, n_embd=384, n_layer=int(model_name))
        )
    else:
        model = GPT2LMHeadModel.from_pretrained(model_name)
    replica = torch.nn.parallel.DistributedDataParallel(model.eval())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for batch in torch.randint(model.config.vocab_size, (STEPS, BATCH, LENGTH)):
        tokens = batch.chunk(size)[rank]
        replica(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    Path(folder, f"{os.getpid()}.peak").write_text(str(peak))
    del replica
    dist.destroy_process_group()


def processor_seconds() -> float:
    """Of all descendants that have ended."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(launcher: list[str], model_name: str) -> Cost:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", *launcher, __file__, model_name, folder]
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        started, used_before = time.perf_counter(), processor_seconds()
        ran = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        seconds = time.perf_counter() - started
        if ran.returncode:
            sys.exit(ran.stderr)
        peak = max(int(path.read_text()) for path in Path(folder).glob("*.peak"))
        return Cost(seconds, processor_seconds() - used_before, peak)


def report(title: str, model_name: str) -> tuple[Cost, int]:
    torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node"]
    plain = [measure([*torchrun, str(ranks)], model_name) for ranks in (1, RANKS)]
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "reference")
        whole = measure(
            ["rankwise", "compare", "-n", str(RANKS), "--device", "cpu", "--save", str(saved)], model_name
        )
        size = saved.stat().st_size
    time_ratio = whole.seconds / sum(cost.seconds for cost in plain)
    work_ratio = whole.processor_seconds / sum(cost.processor_seconds for cost in plain)
    memory_ratio = whole.rank_bytes / max(cost.rank_bytes for cost in plain)
    print(
        f"{title}: {whole.seconds:.0f} s, {time_ratio:.2f}× the two plain runs; "
        f"{whole.processor_seconds:.0f} s of processor time, {work_ratio:.2f}×; "
        f"a rank's memory {memory_ratio:.2f}×; the saved reference {size / MIB:.1f} MiB"
    )
    return whole, size


def distilgpt2() -> None:
    from transformers import GPT2LMHeadModel

    GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")  # So that no run pays for the download.
    report("distilgpt2", "distilbert/distilgpt2")


def growth() -> None:
    small, small_size = report("3 layers", "3")
    large, large_size = report("30 layers", "30")
    print(
        f"ten times the model: {large.seconds / small.seconds:.1f}× the time, "
        f"{large.processor_seconds / small.processor_seconds:.1f}× the processor time, "
        f"{large_size / small_size:.1f}× the space"
    )


def main() -> None:
    parts = {"distilgpt2": distilgpt2, "growth": growth}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", nargs="?", choices=parts, help="both by default")
    chosen = parser.parse_args().part
    for name in [chosen] if chosen else parts:
        parts[name]()


if __name__ == "__main__":
    if "RANK" in os.environ:
        train(*sys.argv[1:])
    else:
        main()
