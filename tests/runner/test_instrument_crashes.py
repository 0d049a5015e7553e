"""An instrument or watcher that crashes is reported and switched off, and changes no verdict."""

import pytest

from tests.runner.suite import run_suite

BROKEN_PART = """
import os
from rankwise.instruments.catalogue import CHECKERS, Checker
from rankwise.plugin.rank.task import TestTask

class Broken:
    def __getattr__(self, name):
        def method(*arguments, **keywords):
            if f"[{name}]" in os.environ["TEST"]:
                raise ZeroDivisionError(name)
            return {"poll": [], "attachments": [], "stranded": frozenset()}.get(name)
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
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("instruments")
    (folder / "conftest.py").write_text(BROKEN_PART)
    return run_suite(folder, SUITE)


def test_the_verdicts_stand_and_the_crash_is_told(run):
    assert len(run.outcomes) == 6
    for name, outcome in run.outcomes.items():
        is_good = name.startswith("test_good")
        assert outcome.status == ("passed" if is_good else "failed")
        expected = ["instrument-crashed"] if is_good else ["rank-failed", "instrument-crashed"]
        assert [finding.code for finding in outcome.findings] == expected
    assert "the broken checks crashed and were switched off: ZeroDivisionError" in run.output
