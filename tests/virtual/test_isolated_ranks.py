"""Ranks that a launcher shows one device each, so that all of them use device 0."""

import pytest

from tests.support import run_script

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
        (("", ""), ["wrong-device"]),
    ],
)
def test_the_variable_says_whether_two_ranks_share_a_device(visible, codes):
    assert run_script(PROGRAM, *visible, device="virtual-cuda").codes == codes
