"""torch's stager drops `pin_memory` on every accelerator but CUDA. From that red run to a verified fix."""

from pathlib import Path

import pytest

from rankwise.virtual.availability import unavailable_reason
from tests.triage.support import commit_all, python, rankwise, write

TEST = "tests/test_staging.py::test_pinned"
WITH_TORCHS_STAGER = """
    from torch.distributed.checkpoint._state_dict_stager import StateDictStager

    def make_stager():
        return StateDictStager(pin_memory=True)
"""
WITH_OUR_STAGER = """
    from rankwise.staging import Stager

    def make_stager():
        return Stager(pin_memory=True)
"""
SUITE = """
    import pytest, torch
    from saving import make_stager

    @pytest.mark.ranks(2)
    def test_pinned(world):
        staged = make_stager().stage({"weight": torch.ones(4, device=world.device)})
        assert staged["weight"].is_pinned() == (world.device.type != "cpu")
"""


@pytest.mark.slow
def test_the_pinning_fault_from_triage_to_a_verified_fix():
    if reason := unavailable_reason():
        pytest.skip(reason)
    write("pyproject.toml", '[tool.rankwise]\ndevice = "virtual"\n[tool.pytest.ini_options]')
    write("saving.py", WITH_TORCHS_STAGER)
    write("tests/test_staging.py", SUITE)
    commit_all()

    python("-m", "pytest", "--rankwise-record=run.jsonl", "--rankwise-html=run.html")
    said = rankwise("triage", "run.jsonl")
    assert (said.status, said.group["tests"], said.group["ranks"]) == (1, [TEST], [0, 1])
    assert "is_pinned()" in said.group["location"]["source"]
    assert said.group["labels"]["device"] == ["virtual"]
    assert "is_pinned()" in Path("run.html").read_text()

    conclusion = rankwise("reproduce", TEST, "--repeat", 1)["conclusion"]
    assert (
        conclusion
        == "fails on virtual at any world size and passes on cpu: a device bug, not a distributed one"
    )

    write("saving.py", WITH_OUR_STAGER)
    said = rankwise("verify", "--base", "HEAD", TEST)
    assert (said.status, said["verdict"]) == (0, "fixed"), said.words

    write("saving.py", "import pytest\ndef make_stager(): pytest.skip('needs CUDA')")
    said = rankwise("verify", "--base", "HEAD", TEST)
    assert (said.status, said["verdict"]) == (1, "hidden"), said.words
