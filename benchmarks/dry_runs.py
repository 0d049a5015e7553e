"""What `rankwise dry-run` costs: whole answers, and one rank against the same steps under FakeTensorMode."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

JOBS = Path(__file__).with_name("dry_run")
ANSWERS = {
    "8b": ["-n", "128", JOBS / "llama.py"],
    "70b": ["-n", "512", JOBS / "llama.py", "--model", "70b", "--tensor-parallel", "8"],
}
COMMAND = [sys.executable, "-m", "rankwise", "dry-run", "--memory", "95GiB"]
RANKS, STEPS = 128, 2
MIB = 2**20
# The rank's own processor time, up to and including its account.
TIMED = """
import runpy, sys, time
from rankwise.dry.capture.observer import DryObserver

account = DryObserver.account
DryObserver.account = lambda observer: (account(observer), print("took", time.process_time()))[0]
runpy.run_path(sys.argv.pop(), run_name="__main__")
"""


def family_bytes(pid: int) -> int:
    """Shared pages count once."""
    try:
        own = re.search(r"Pss: +(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())
        lists = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")]
    except OSError:
        return 0
    return (int(own[1]) * 1024 if own else 0) + sum(
        family_bytes(int(child)) for child in " ".join(lists).split()
    )


def answer(name: str) -> None:
    began, before, peak = time.monotonic(), sum(os.times()[2:4]), 0
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen([*COMMAND, *ANSWERS[name]], stdout=output, stderr=output)
        while process.poll() is None:
            peak = max(peak, family_bytes(process.pid))
            time.sleep(0.5)
        output.seek(0)
        text = output.read()
    if process.returncode:
        sys.exit(text)
    seconds, processor = time.monotonic() - began, sum(os.times()[2:4]) - before
    print(f"{name}: {seconds:.0f} s, {processor:.0f} s of processor, {peak / MIB:.0f} MiB")
    print(" ", *re.findall(r"^fits.*", text, re.MULTILINE))


def under_fake_tensors() -> float:
    """The same work as a dry run's rank: the steps, and the next one's gradients. Imports are left out."""
    import torch
    import torch._dynamo
    import torch.distributed as dist
    from dry_run import llama
    from torch._subclasses import FakeTensorMode
    from torch.testing._internal.distributed.fake_pg import FakeStore

    began, options, device = time.process_time(), llama.parse([]), torch.device("cpu")
    dist.init_process_group("fake", rank=0, world_size=RANKS, store=FakeStore())
    meshes = {"dp": llama.make_mesh(options, "cpu")["dp"]}
    with FakeTensorMode():
        model, optimizer = llama.build(options, device, meshes)
        for _ in range(STEPS):
            llama.compute_gradients(options, model, device)
            optimizer.step()
        llama.compute_gradients(options, model, device)
    return time.process_time() - began


def one_rank() -> None:
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "timed.py")
        script.write_text(TIMED)
        options = ["-n", str(RANKS), "--ranks", "0", "--steps", str(STEPS), script, JOBS / "llama.py"]
        ran = subprocess.run([*COMMAND, *options], capture_output=True, text=True, check=True)
    dry, fake = float(re.findall(r"took (\S+)", ran.stdout)[0]), under_fake_tensors()
    print(f"one rank of 8b: {dry:.1f} s of processor, {dry / fake:.2f} of FakeTensorMode's {fake:.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=[*ANSWERS, "rank"])
    part = parser.parse_args().part
    one_rank() if part == "rank" else answer(part)
