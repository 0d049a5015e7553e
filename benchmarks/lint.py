"""Time of `rankwise lint` on a tree, against TorchFix, on one core, and as the tree grows.

    python benchmarks/lint.py [TREE] [--torchfix PATH]

TREE defaults to the installed `torch/distributed/fsdp`. TorchFix pins an old libcst, so install it in an
environment of its own and give the path of its command.
"""

import argparse
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from rankwise.lint import lint_paths


class Cost(NamedTuple):
    wall: float
    cpu: float


def measure(command: list[str], folder: Path, *, cores: int | None = None) -> Cost:
    def pin() -> None:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])

    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, preexec_fn=pin, check=False)
    wall, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode > 1 or "Traceback" in done.stderr or not done.stdout + done.stderr:
        sys.exit(f"{command[0]} failed: {done.stderr}")
    return Cost(wall, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tree", nargs="?", type=Path)
    parser.add_argument("--torchfix", default=shutil.which("torchfix"))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    tree = arguments.tree or Path(find_spec("torch").origin).parent / "distributed" / "fsdp"
    lint = [sys.executable, "-m", "rankwise", "lint"]
    copies = [f"copy{number}" for number in range(4)]
    runs = {
        "rankwise lint": ([*lint, copies[0]], None),
        "  with --diff": ([*lint, "--diff", copies[0]], None),
        "  on one core": ([*lint, copies[0]], 1),
        "  on 2 copies": ([*lint, *copies[:2]], None),
        "  on 4 copies": ([*lint, *copies], None),
    }
    if arguments.torchfix:
        runs["TorchFix"] = ([os.path.abspath(arguments.torchfix), copies[0]], None)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for copy in copies:
            shutil.copytree(tree, folder / copy, ignore=shutil.ignore_patterns("__pycache__", ".git"))
        results = lint_paths([folder / copies[0]])
        parsed, cores = sum(result.parsed for result in results), len(os.sched_getaffinity(0))
        print(f"{tree}: {len(results)} files, {parsed} parsed, {cores} cores")
        rounds = [
            {label: measure(command, folder, cores=cores) for label, (command, cores) in runs.items()}
            for _ in range(arguments.rounds)
        ]
    best = {label: min(each[label] for each in rounds) for label in runs}
    for label, cost in best.items():
        ratio = cost.wall / best["rankwise lint"].wall
        print(f"{label:14} {cost.wall:6.2f} s  {ratio:5.2f}×  ({cost.cpu:.2f} CPU-seconds)")
    if not arguments.torchfix:
        print("TorchFix was not found; give --torchfix to compare with it.")


if __name__ == "__main__":
    main()
