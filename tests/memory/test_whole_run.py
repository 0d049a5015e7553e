"""Tracking that is asked for from outside the program."""

import json

import pytest

from tests.support import run_command, run_script

PROGRAM = """
import sys
import torch

model, kept = torch.nn.Linear(16, 1024), []
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(6):
    model(torch.ones(256, 16)).square().sum().backward()
    optimizer.step()
    kept.append(torch.ones(4096))
    if "fixed" in sys.argv:
        kept.clear()
"""


def test_a_leak_is_found_only_where_there_is_one():
    ran = run_script(PROGRAM, ranks=1, track_memory=True)
    assert [finding.headline for finding in ran.findings] == [
        "warning[memory-leak]: memory on cpu grew by 16.0 KiB in each of 5 steps"
    ]
    assert run_script(PROGRAM, "fixed", ranks=1, track_memory=True).codes == []


def test_running_out_is_explained_with_every_line():
    (finding,) = run_script(f"{PROGRAM}torch.empty(2**60)", ranks=1, track_memory=True).findings
    assert finding.code == "out-of-memory"
    assert "96.0 KiB other tensors in 6 blocks (ones, held by `kept`)" in str(finding)


@pytest.mark.slow
def test_the_flag(tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    ran = run_command("run", "-n1", "--device=cpu", "--track-memory", "--json=-", "train.py", cwd=tmp_path)
    (finding,) = json.loads(ran.stdout)["findings"]
    assert (ran.returncode, finding["locations"][0]["source"]) == (0, "kept.append(torch.ones(4096))")
