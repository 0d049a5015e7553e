"""Switching codes off, and what happens when the sanitizer itself goes wrong."""

import subprocess
import sys

import torch
import torch.distributed as dist

import rankwise
from tests.support import run_on_ranks


def two_faults(world, *ignored):
    with rankwise.ignore(*ignored if world.rank else ()):
        dist.all_reduce(torch.ones(2, dtype=torch.int32 if world.rank else torch.float32))
    dist.broadcast(torch.ones((2, 3) if world.rank else (3, 2)), 0)


def test_only_the_first_fault_is_reported():
    assert run_on_ranks(two_faults).codes == ["dtype-mismatch"]


def test_a_block_on_one_rank_switches_off_one_code_and_matching_goes_on():
    assert run_on_ranks(two_faults, "dtype-mismatch").codes == ["shape-mismatch"]


def test_codes_can_be_switched_off_for_a_whole_job():
    assert run_on_ranks(two_faults, ignore=frozenset({"dtype-mismatch", "shape-mismatch"})).codes == []
    assert run_on_ranks(two_faults, sanitize=False).codes == []


def test_an_ignored_call_runs():
    def program(world):
        column = torch.ones(2, 2)[:, 0]
        with rankwise.ignore("non-dense", "buffer-race", "unwaited-work"):
            dist.all_gather([torch.empty(2), torch.empty(2)], column)
            total = torch.ones(2)
            work = dist.all_reduce(total, async_op=True)
            total.sum()
            dist.barrier(async_op=True)
        work.wait()
        return total.tolist()

    ran = run_on_ranks(program)
    assert (ran.codes, ran.values) == ([], [[2, 2]] * 2)


def test_a_crash_of_the_sanitizer_is_a_warning_and_the_call_still_runs():
    def program(world):
        from rankwise.sanitize.capture import forms

        if world.rank == 0:
            forms.describe = None
        total = torch.ones(1)
        dist.all_reduce(total)
        dist.all_reduce(total)
        return total.item()

    ran = run_on_ranks(program)
    assert (ran.codes, ran.values) == (["instrument-crashed"], [4, 4])


def test_the_matcher_needs_no_torch():
    check = "import sys, rankwise.sanitize.matching; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0
