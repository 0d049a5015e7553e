"""The suite in torch's wheel, unchanged.

`speed` runs a sample on torch's runner and on ours, with gloo on the CPU: about five minutes.
`nccl` runs all of it on virtual-cuda, and lists what does not pass: about five minutes.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from rankwise.records.record_file import read_record

SUITE = Path(__file__).parent.parent / "tests" / "harnesses" / "suites" / "torch_wheel.py"
SAMPLE = """
def pytest_collection_modifyitems(items):
    items[:] = items[::{every}]
"""


def run(backend, size, device, every):
    """Each test's outcome, and the seconds that the whole process took."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copy(SUITE, folder / "test_wheel.py")
        (folder / "conftest.py").write_text(SAMPLE.format(every=every))
        (folder / "pyproject.toml").write_text(f"[tool.rankwise]\nvirtual-devices = {size}\ntimeout = 150\n")
        command = [sys.executable, "-m", "pytest", "--rankwise-record=record.jsonl"]
        command += [f"--rankwise-device={device}"] if device else []
        environment = {"BACKEND": backend, "WORLD_SIZE": str(size), "GLOO_SOCKET_IFNAME": "lo"}
        began = time.perf_counter()
        done = subprocess.run(
            command, cwd=folder, env=os.environ | environment, capture_output=True, text=True
        )
        seconds = time.perf_counter() - began
        if done.returncode not in (0, 1):
            sys.exit(done.stdout + done.stderr)
        outcomes = read_record(folder / "record.jsonl").outcomes
    return {outcome.test.rpartition("::")[2]: outcome for outcome in outcomes}, seconds


def speed(size, every):
    ours, our_seconds = run("gloo", size, "cpu", every)
    stock, stock_seconds = run("gloo", size, None, every)
    print(f"{len(ours)} tests on {size} ranks: {dict(Counter(outcome.status for outcome in ours.values()))}")
    in_tests = [sum(outcome.duration for outcome in side.values()) for side in (stock, ours)]
    for what, (theirs, mine) in {"in tests": in_tests, "whole process": (stock_seconds, our_seconds)}.items():
        print(f"{what:14} torch {theirs:6.1f} s   rankwise {mine:5.1f} s   {theirs / mine:4.1f}x")
    for name, outcome in ours.items():
        if outcome.status != stock[name].status:
            print(f"{name}: {stock[name].status} on torch's runner, {outcome.status} here: {outcome.message}")


def nccl(size, every):
    outcomes, seconds = run("nccl", size, "virtual-cuda", every)
    ran = {name: outcome for name, outcome in outcomes.items() if outcome.status != "skipped"}
    failed = {name: outcome for name, outcome in ran.items() if outcome.status != "passed"}
    passed = len(ran) - len(failed)
    print(f"{len(ran)} of {len(outcomes)} ran in {seconds:.0f} s; {passed} passed ({passed / len(ran):.0%})")
    for name, outcome in failed.items():
        print(f"{name}: {outcome.message.splitlines()[0][:200]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "nccl"], nargs="?", default="speed")
    parser.add_argument("--ranks", type=int, help="default: 3 for speed and 2 for nccl")
    parser.add_argument("--every", type=int, help="take every Nth test; default: 10 for speed and 1 for nccl")
    given = parser.parse_args()
    if given.what == "speed":
        speed(given.ranks or 3, given.every or 10)
    else:
        nccl(given.ranks or 2, given.every or 1)
