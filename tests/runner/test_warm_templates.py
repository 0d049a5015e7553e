"""What a template does ahead for its ranks changes nothing that they see."""

import os
import subprocess
import sys

import pytest
import torch

from rankwise._torch.forking import accelerator_has_started
from tests.runner.suite import run_suite

EXIT_HANDLERS = """
import atexit, weakref

def note(text):
    with open("notes", "a") as notes:
        print(text, file=notes)

def kept(): pass

atexit.register(note, "handler of pytest")
weakref.finalize(kept, note, "finalizer of pytest")
MEMORY = bytearray(8 * 2**20)

@pytest.mark.ranks(2)
@pytest.mark.parametrize("turn", range(3))
def test_it(turn):
    assert not any(MEMORY[::4096])
    MEMORY[::4096] = b"x" * 2048
    meet()
    weakref.finalize(kept, note, "finalizer of a rank")
"""

HUGE_PAGES = """
import mmap, re, sys
from rankwise.launch.pages import use_huge_pages

def kib(name):
    return int(re.search(name + r": +(\\d+)", open("/proc/self/smaps_rollup").read())[1])

trial = mmap.mmap(-1, 2**23, mmap.MAP_PRIVATE)
trial.write(b"x" * len(trial))
try:
    trial.madvise(25)  # MADV_COLLAPSE
except OSError:
    sys.exit(77)
trial.close()

full = b"x" * 2**25
sparse = mmap.mmap(-1, 2**28, mmap.MAP_PRIVATE)
sparse.madvise(mmap.MADV_DONTDUMP)  # So that the kernel does not merge it with its neighbour.
sparse[::2**21] = b"x" * 128
before = kib("Anonymous")
use_huge_pages()
print(kib("AnonHugePages") // 1024, (kib("Anonymous") - before) // 1024)
"""


def test_ranks_get_neither_exit_handlers_nor_memory_from_earlier_ones(tmp_path):
    run = run_suite(tmp_path, EXIT_HANDLERS)
    assert run.status == 0, run
    notes = sorted((tmp_path / "notes").read_text().splitlines())
    assert notes == [*["finalizer of a rank"] * 6, "finalizer of pytest", "handler of pytest"]


def test_memory_in_use_moves_into_huge_pages_and_empty_memory_stays_empty():
    done = subprocess.run([sys.executable, "-c", HUGE_PAGES], capture_output=True, text=True, check=False)
    if done.returncode == 77:
        pytest.skip(f"Linux {os.uname().release} gives no huge pages here")
    assert done.returncode == 0, done.stderr
    huge_mib, grown_mib = map(int, done.stdout.split())
    assert huge_mib >= 28
    assert grown_mib < 32


@pytest.mark.parametrize("gpus", [0, 1])
def test_asking_for_a_gpu_spoils_forks_only_where_there_is_one(gpus, monkeypatch):
    """The patches stand in for a fork of a CUDA build that has called `torch.cuda.is_available()`."""
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert accelerator_has_started() == bool(gpus)
