"""One real pytest run, looked at from several sides."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import outside_environment

SUITE = """
import unittest

import pytest
import torch

import rankwise

@pytest.mark.memory_budget("5MiB")
def test_inside():
    weights = torch.ones(2**20)

@pytest.mark.memory_budget("3 MB")
def test_over():
    weights = torch.ones(2**20)

@pytest.fixture
def large():
    return torch.ones(2**22)

@pytest.mark.memory_budget("5m")
def test_fixtures_are_baseline(large):
    weights = torch.ones(2**20)

@pytest.mark.memory_budget("1TB")
def test_slack():
    weights = torch.ones(2**20)

@pytest.mark.memory_budget(phases={"load": "1MiB"})
def test_phase():
    with rankwise.memory.current().phase("load"):
        weights = torch.ones(2**20)

@pytest.mark.memory_budget("1k")
def test_own_failure():
    assert torch.ones(2**20).sum() == 0

@pytest.mark.memory_budget("1k")
def test_skip():
    weights = torch.ones(2**20)
    pytest.skip("no reason")

@pytest.mark.memory_budget
def test_no_size(): pass

@pytest.mark.memory_budget("much")
def test_bad_size(): pass

@pytest.mark.memory_budget("1MiB", devcie="cpu")
def test_bad_key(): pass

def test_out_of_memory():
    torch.empty(2**58)

@pytest.mark.memory_budget("3MiB")
class TestCase(unittest.TestCase):
    def test_case(self):
        weights = torch.ones(2**20)

@pytest.mark.ranks(2, devices="virtual")
@pytest.mark.memory_budget("6MiB")
def test_ranks(world):
    weights = torch.ones(2**20 * (1 + world.rank), device=world.device)
"""


def run_suite(folder, source, **environment):
    (folder / "test_suite.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "--strict-markers", "--rankwise-json", "result.json"]
    ran = subprocess.run(
        command,
        cwd=folder,
        env=outside_environment() | environment,
        capture_output=True,
        text=True,
        timeout=240,
    )
    tests = json.loads((folder / "result.json").read_text())["tests"]
    return {test["test"].rpartition("::test_")[2].partition("[")[0]: test for test in tests}, ran.stdout


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    return run_suite(tmp_path_factory.mktemp("suite"), SUITE)


@pytest.mark.parametrize(
    ("name", "status", "codes"),
    [
        ("inside", "passed", []),
        ("over", "failed", ["over-budget"]),
        ("fixtures_are_baseline", "passed", []),
        ("slack", "passed", ["slack-budget"]),
        ("phase", "failed", ["over-budget"]),
        ("own_failure", "failed", []),
        ("skip", "skipped", []),
        ("out_of_memory", "failed", ["out-of-memory"]),
        ("case", "failed", ["over-budget"]),
        ("ranks", "failed", ["over-budget"]),
    ],
)
def test_verdicts(suite, name, status, codes):
    test = suite[0][name]
    assert (test["status"], [finding["code"] for finding in test["findings"]]) == (status, codes)


def test_the_report_gives_limit_actual_and_line(suite):
    tests, output = suite
    assert "the budget on cpu is 2.9 MiB and the peak is 4.0 MiB" in output
    assert "weights = torch.ones(2**20)  4.0 MiB other tensors" in output
    assert tests["ranks"]["findings"][0]["ranks"] == [1]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("no_size", "give one size"),
        ("bad_size", "'much' is not a size"),
        ("bad_key", "did you mean 'device'"),
    ],
)
def test_a_bad_marker_fails_its_test(suite, name, cause):
    assert suite[0][name]["status"] == "failed"
    assert cause in suite[0][name]["message"]


def test_with_no_compiler_the_budget_fails_and_says_why(tmp_path):
    source = "import pytest\n@pytest.mark.memory_budget('1MiB')\ndef test_it(): pass\n"
    tests, _ = run_suite(
        tmp_path, source, RANKWISE_CACHE_DIR=os.fspath(tmp_path / "cache"), CXX="no-such-c++"
    )
    assert tests["it"]["status"] == "failed"
    assert "cannot be measured: the memory tap needs a C++ compiler" in tests["it"]["message"]
