"""Ranks that a launcher shows one device each, so that all of them use device 0."""

import sys

import pytest

from tests.support import outside_environment, run_command, run_script

PROGRAM = """
import os, sys, torch, torch.distributed as dist

os.environ["CUDA_VISIBLE_DEVICES"] = sys.argv[1 + int(os.environ["RANK"])]
dist.init_process_group("nccl")
total = torch.ones(1, device="cuda:0")
dist.all_reduce(total)
assert total.item() == 2
"""


@pytest.mark.parametrize(
    ("visible", "codes"),
    [
        (("0", "1"), []),
        (("2,3", "3,2"), []),
        (("3", "3"), ["wrong-device"]),
        (("1", "1,0"), ["wrong-device"]),
        (("", ""), ["rank-failed"]),
    ],
)
def test_the_variable_says_whether_two_ranks_share_a_device(visible, codes):
    assert run_script(PROGRAM, *visible, device="virtual-cuda").codes == codes


def test_the_variable_sets_the_count_until_the_device_starts():
    source = """
        import os, pytest, torch
        for visible, count in (("", 0), ("-1", 0), ("4, 5,GPU-0a", 3), ("1,-1,2", 1)):
            os.environ["CUDA_VISIBLE_DEVICES"] = visible
            assert torch.cuda.device_count() == torch.accelerator.device_count() == count
            assert torch.cuda.is_available() == (count > 0)
        with pytest.raises(RuntimeError, match="invalid device ordinal"):
            torch.ones(1, device="cuda:1")
        os.environ["CUDA_VISIBLE_DEVICES"] = "0,1"
        assert torch.cuda.device_count() == 1
    """
    assert run_script(source, ranks=1, device="virtual-cuda").codes == []


@pytest.mark.slow
def test_the_value_that_rankwise_is_given_hides_nothing():
    count = f"{sys.executable} -c 'import torch; print(torch.cuda.device_count())'"
    line = f"{count}; CUDA_VISIBLE_DEVICES=1 {count}"
    environment = {**outside_environment(), "CUDA_VISIBLE_DEVICES": ""}
    ran = run_command("exec", "--device=virtual-cuda", "--", "sh", "-c", line, env=environment)
    assert ran.stdout.split() == ["2", "1"], ran.stderr
