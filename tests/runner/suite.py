"""Runs real pytest on files that a test writes, and reads the run record back."""

import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

from rankwise.records.record_file import read_record
from tests.support import outside_environment

HEADER = """\
import ctypes, os, signal, sys, time, unittest
import pytest, torch, torch.distributed as dist

def meet():
    dist.all_reduce(torch.ones(2))

"""


@dataclass
class SuiteRun:
    folder: Path
    status: int
    output: str

    @property
    def outcomes(self):
        outcomes = read_record(self.folder / "record.jsonl").outcomes
        return {(outcome.test.partition("::")[2] + outcome.subtest): outcome for outcome in outcomes}

    @property
    def statuses(self):
        return {name: outcome.status for name, outcome in self.outcomes.items()}

    def __getitem__(self, name):
        return self.outcomes[name]

    def __repr__(self):
        return self.output


def write_suite(folder, source, name="test_it.py"):
    Path(folder, name).write_text(HEADER + textwrap.dedent(source))


def pytest_command(*arguments, device="cpu"):
    named = ["--rankwise-device", device] if device else []
    return [sys.executable, "-m", "pytest", "--rankwise-record", "record.jsonl", *named, *arguments]


def run_suite(folder, source=None, *arguments, device="cpu", environment=None):
    if source is not None:
        write_suite(folder, source)
    done = subprocess.run(
        pytest_command(*arguments, device=device),
        cwd=folder,
        env={**outside_environment(), **(environment or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=240,
        check=False,
    )
    return SuiteRun(Path(folder), done.returncode, done.stdout)
