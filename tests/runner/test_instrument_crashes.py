"""An instrument or watcher that crashes is switched off. It fails the test, and hides no other fault."""

import pytest

from tests.runner.suite import run_suite

BROKEN_PART = """
import os
from rankwise.instruments.catalogue import CHECKERS, Checker
from rankwise.plugin.rank.task import TestTask
from rankwise.records.checked import Checked

class Broken:
    def __getattr__(self, name):
        def method(*arguments, **keywords):
            if f"[{name}]" in os.environ["TEST"]:
                raise ZeroDivisionError(name)
            return {"poll": [], "attachments": [], "stranded": frozenset(), "checked": Checked()}.get(name)
        return method

def pytest_runtest_logstart(nodeid):
    os.environ["TEST"] = nodeid

def prepare(task, rank, prepare=TestTask.prepare):
    os.environ["TEST"] = task.key
    prepare(task, rank)

TestTask.prepare = prepare
CHECKERS.append(Checker("broken", 99, lambda scope: Broken(), lambda scope: Broken()))
"""

SUITE = """
@pytest.mark.ranks(2)
@pytest.mark.parametrize("method", ["start", "poll", "rank_ended"])
def test_good(method):
    meet()

@pytest.mark.ranks(2)
@pytest.mark.parametrize("method", ["start", "explain", "poll"])
def test_bad(world, method):
    assert world.rank == 0

@pytest.mark.ranks(2, sanitize={"instrument-crashed": False})
@pytest.mark.parametrize("method", ["start", "poll"])
def test_accepted(method):
    meet()
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("instruments")
    (folder / "conftest.py").write_text(BROKEN_PART)
    return run_suite(folder, SUITE)


def test_a_crash_fails_the_test_unless_it_is_ignored(run):
    expected = {
        "test_good": ("failed", ["instrument-crashed"]),
        "test_bad": ("failed", ["rank-failed", "instrument-crashed"]),
        "test_accepted": ("passed", []),
    }
    assert len(run.outcomes) == 8
    for name, outcome in run.outcomes.items():
        codes = [finding.code for finding in outcome.findings]
        assert (outcome.status, codes) == expected[name.partition("[")[0]]
    assert "the broken checks crashed and were switched off: ZeroDivisionError" in run.output
    assert "not checked: broken (crashed)" in run.output


def test_the_ranks_run_on_and_are_not_blamed(run):
    for method in ("start", "poll", "rank_ended"):
        assert [rank.status for rank in run[f"test_good[{method}]"].ranks] == ["passed", "passed"]
