"""Time and peak memory of `rankwise triage` on large files, at two sizes, against the simplest reader.

python benchmarks/triage.py [--scale 0.1]
"""

import argparse
import os
import random
import string
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

STAMP = "2026-07-30T10:55:18.2467887Z "
TRACEBACK = (
    "Traceback (most recent call last):\n"
    + '  File "/app/model.py", line 70, in forward\n    return self.layers(x)\n' * 6
    + "RuntimeError: shape {number} is invalid for input {kind}"
)
SEARCH_LINES = (
    "import re, sys; error = re.compile(r'\\w+Error: |FAILED|error:')\n"
    "for line in open(sys.argv[1]): error.search(line)"
)
PARSE_TREE = "import sys, xml.etree.ElementTree as tree; tree.parse(sys.argv[1])"


def log_chunks(megabytes: int) -> Iterator[str]:
    """A verbose pytest run in which one test in a thousand fails, and each prints 100 lines."""
    yield "=== test session starts ===\n"
    written = number = 0
    while written < megabytes * 10**6:
        number += 1
        lines = [f"tests/test_ops.py::TestOps::test_case_{number}"]
        lines += [
            f"[rank{step % 4}]: step {step}: loss 2.3017, lr 0.0003, 18432 tokens/s" for step in range(100)
        ]
        if has_failed := number % 1000 == 0:
            lines += [f"[rank1]: {line}" for line in TRACEBACK.format(number=number, kind="x").splitlines()]
        lines.append("FAILED" if has_failed else "PASSED")
        chunk = "".join(f"{STAMP}{line}\n" for line in lines)
        written += len(chunk)
        yield chunk
    yield f"=== {number // 1000} failed, {number - number // 1000} passed in 99.0s ===\n"


def varied_log_chunks(megabytes: int) -> Iterator[str]:
    """The same run with other words in every line, so that no line can be passed over."""
    chance = random.Random(0)
    for chunk in log_chunks(megabytes):
        first, *rest = chunk.split("tokens/s")
        yield first + "".join(f"{random_word(chance)}{part}" for part in rest)


def random_word(chance: random.Random) -> str:
    return "".join(chance.choices(string.ascii_lowercase, k=8))


def time_with_ledger(failures: int) -> float:
    """Each failure has an error of its own, and the ledger has an entry for every fifth."""
    chance = random.Random(0)
    case = '<testcase classname="a" name="test_{0}"><failure message="KeyError: {0}"/></testcase>'
    entry = '[[failure]]\ntests = ["a.py::*old_{0}*"]\nissue = "1"\nmatch = "no {0}.+here"\n'
    cases = "".join(case.format(random_word(chance)) for _ in range(failures))
    entries = "".join(entry.format(random_word(chance)) for _ in range(failures // 5))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "run.xml").write_text(f"<testsuite>{cases}</testsuite>")
        Path(folder, "known.toml").write_text(entries)
        return measure(Path(folder), "-m", "rankwise", "triage", "run.xml", "--ledger", "known.toml")[0]


def junit_chunks(cases: int) -> Iterator[str]:
    """One case in ten fails, for one of five causes, and each has 1 kB of output."""
    yield "<testsuites><testsuite>"
    for number in range(cases):
        error = TRACEBACK.format(number=number, kind="abcde"[number // 10 % 5])
        failure = f"<failure>{error}</failure>" if number % 10 == 0 else ""
        output = "step 1: loss 2.3017\n" * 50
        name = f'classname="tests.test_{number // 100}.TestOps" name="test_case_{number}"'
        yield f"<testcase {name}>{failure}<system-out>{output}</system-out></testcase>\n"
    yield "</testsuite></testsuites>"


def measure(folder: Path, *arguments: str) -> tuple[float, float]:
    """CPU seconds and peak MiB of a new interpreter."""
    process = subprocess.Popen([sys.executable, *arguments], cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in (0, 1):
        sys.exit(f"{arguments} ended with status {process.returncode}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def compare(label: str, size: int, chunks: Callable[[int], Iterator[str]], peer: str, peer_code: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "input")
        with path.open("w") as file:
            file.writelines(chunks(size))
        seconds, memory = measure(path.parent, "-m", "rankwise", "triage", path.name, "--json", "out.json")
        if not Path(folder, "out.json").exists():
            sys.exit("rankwise triage wrote no result")
        peer_seconds, peer_memory = measure(path.parent, "-c", peer_code, path.name)
    print(
        f"{label.format(size):<22} {seconds:5.1f} s {memory:4.0f} MiB   "
        f"{peer}: {peer_seconds:4.1f} s {peer_memory:4.0f} MiB   time ratio {seconds / peer_seconds:.1f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0)
    scale = parser.parse_args().scale
    for megabytes in (50, 200):
        compare("log, {} MB", round(megabytes * scale), log_chunks, "one pattern a line", SEARCH_LINES)
    compare("varied log, {} MB", round(50 * scale), varied_log_chunks, "one pattern a line", SEARCH_LINES)
    failures = round(5000 * scale)
    few, many = time_with_ledger(failures), time_with_ledger(10 * failures)
    print(f"{failures:,} failures, ledger: {few:.1f} s; ten times both: {many:.1f} s, ratio {many / few:.1f}")
    for cases in (25_000, 100_000):
        compare("JUnit, {:,} cases", round(cases * scale), junit_chunks, "ElementTree.parse", PARSE_TREE)


if __name__ == "__main__":
    main()
