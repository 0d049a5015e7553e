"""Known failures inside real pytest runs."""

from pathlib import Path

import pytest

from rankwise.records.record_file import read_record
from tests.triage.support import python, rankwise, write

SUITE = """
    import unittest
    import pytest

    known = pytest.mark.known_failure

    def test_listed(): raise MemoryError("out of memory: 3 GiB")
    def test_another_way(): raise TypeError("bad argument")
    def test_passes(): pass
    def test_flaky_passes(): pass
    def test_flaky_fails(): raise MemoryError("out of memory")
    def test_expired(): raise MemoryError("out of memory")
    def test_other_device(): raise MemoryError("out of memory")
    def test_other_torch(): raise MemoryError("out of memory")

    def test_words_only_in_source_and_output():
        print("RuntimeError: out of memory")
        raise TypeError("bad argument")  # out of memory

    def test_new_error_while_handling():
        try:
            raise MemoryError("out of memory")
        except MemoryError:
            raise TypeError("bad argument")

    def test_wrapped():
        raise RuntimeError("step failed") from MemoryError("out of memory")

    @pytest.fixture
    def model(): raise MemoryError("out of memory")
    def test_setup(model): pass

    @pytest.mark.parametrize("device", ["cuda", "xpu"])
    def test_on(device): raise MemoryError("out of memory")

    def test_subtests(subtests):
        for size in (1, 2):
            with subtests.test(size=size):
                assert size == 1, "out of memory"

    class TestOld(unittest.TestCase):
        def test_subtests(self):
            for error in (MemoryError("out of memory"), TypeError("bad argument")):
                with self.subTest(type(error).__name__):
                    raise error

    @known(issue="https://example.com/7", match="shape \\\\d+")
    def test_marked(): raise ValueError("shape 3 (x)")

    @known(issue="https://example.com/7", match="shape")
    def test_marked_another_way(): raise ValueError("dtype")

    @known(issue="https://example.com/7")
    def test_marked_without_match(): pass
"""
LEDGER = """
    [[failure]]
    tests = ["test_listed", "test_a.py::test_another_way", "test_a.py::test_passes", "test_words*",
             "test_new_*", "test_wrapped", "test_setup", "test_subtests",
             "test_a.py::test_renamed", "gone/test_b.py::test_x"]
    issue = "https://example.com/1"
    match = "out of memory"
""" + "".join(
    f'    [[failure]]\n    tests = ["{test}"]\n    issue = "#2"\n    match = "out of memory"\n    {limit}\n'
    for test, limit in {
        "test_flaky_*": "flaky = true",
        "test_expired": "expires = 2020-01-01",
        "test_other_device": 'devices = ["xpu"]',
        "test_other_torch": 'torch = "<2"',
        "test_on": 'devices = ["CUDA"]',
    }.items()
)
EXPECTED = {
    "test_listed": "xfailed",
    "test_another_way": "failed",
    "test_passes": "failed",
    "test_flaky_passes": "passed",
    "test_flaky_fails": "xfailed",
    "test_expired": "failed",
    "test_other_device": "failed",
    "test_other_torch": "failed",
    "test_words_only_in_source_and_output": "failed",
    "test_new_error_while_handling": "failed",
    "test_wrapped": "xfailed",
    "test_setup": "xfailed",
    "test_on[cuda]": "xfailed",
    "test_on[xpu]": "failed",
    "test_subtests": "xfailed",
    "TestOld::test_subtests[MemoryError]": "xfailed",
    "TestOld::test_subtests[TypeError]": "failed",
    "test_marked": "xfailed",
    "test_marked_another_way": "failed",
    "test_marked_without_match": "failed",
}


def run_pytest(*options):
    ran = python("-m", "pytest", "--rankwise-record", "run.jsonl", *options)
    outcomes = read_record(Path("run.jsonl")).outcomes
    return ran, {outcome.test.partition("::")[2] + outcome.subtest: outcome.status for outcome in outcomes}


@pytest.fixture
def _suite():
    write("test_a.py", SUITE)
    write("known-failures.toml", LEDGER)


@pytest.mark.usefixtures("_suite")
@pytest.mark.parametrize("options", [[], ["-p", "xdist", "-n", "1", "--tb=native"]], ids=["plain", "xdist"])
def test_a_failure_is_excused_only_for_its_own_error_and_setting(options):
    ran, statuses = run_pytest(*options)
    assert {name: statuses[name] for name in EXPECTED} == EXPECTED
    assert ran.returncode == 1
    for words in (
        "error[unexpected-pass]: test_a.py::test_passes passed",
        "the known failure #2 expired on 2020-01-01",
        "test_a.py::test_renamed matches no test",
        "gone/test_b.py::test_x matches no test",
        "it is limited to xpu, not cpu",
        "missing required field `match`",
    ):
        assert words in ran.stdout
    assert ran.stdout.count("matches no test") == 2


@pytest.mark.usefixtures("_suite")
def test_a_run_of_known_failures_is_green_and_triage_agrees():
    tests = [
        f"test_a.py::{name}" for name in ("test_listed", "test_subtests", "test_marked", "test_flaky_fails")
    ]
    ran, _ = run_pytest(*tests, "--junitxml=run.xml")
    assert ran.returncode == 0, ran.stdout
    assert "test_renamed" not in ran.stdout
    for results in ("run.jsonl", "run.xml"):
        said = rankwise("triage", results)
        assert (said.status, set(said.statuses)) == (0, {"known", "flaky"})
        assert ["https://example.com/7"] in [group["issues"] for group in said["groups"]]


def test_the_marker_needs_no_ledger_and_no_torch():
    write(
        "test_a.py",
        """
        import sys, pytest

        @pytest.mark.known_failure("#1", "no key", torch=">=2", devices="cpu")
        def test_known(): raise KeyError("no key")
        def test_light(): assert "torch" not in sys.modules
        """,
    )
    assert run_pytest()[1] == {"test_known": "xfailed", "test_light": "passed"}
    assert run_pytest("--runxfail")[1]["test_known"] == "failed"


def test_nothing_is_loaded_without_known_failures():
    write("test_a.py", "import sys\ndef test_light(): assert 'rankwise.triage' not in sys.modules")
    assert python("-m", "pytest").returncode == 0


def test_a_bad_ledger_stops_pytest_with_one_line():
    write("known-failures.toml", '[[failure]]\ntests = ["x"]\nmatch = "y"')
    ran = python("-m", "pytest")
    assert ran.returncode == pytest.ExitCode.USAGE_ERROR
    assert "known-failures.toml:1: Object missing required field `issue`" in ran.stdout


def test_every_rank_must_fail_in_the_known_way():
    write(
        "test_a.py",
        """
        import os, signal, pytest, torch.distributed as dist

        known = pytest.mark.known_failure("#1", "out of memory|SIGKILL", devices="cpu")
        pytestmark = [pytest.mark.ranks(2), known]

        def test_one_rank(world):
            if world.rank == 1:
                raise MemoryError("out of memory")
            dist.barrier()

        def test_two_ways(world):
            raise [MemoryError("out of memory"), TypeError("bad argument")][world.rank]

        def test_killed(world):
            os.kill(os.getpid(), signal.SIGKILL)

        def test_subtests(world, subtests):
            with subtests.test("big"):
                raise MemoryError("out of memory")

        def test_passes(world): pass
        """,
    )
    ran, statuses = run_pytest("--rankwise-device=cpu", "--junitxml=run.xml")
    assert statuses == {
        "test_one_rank": "xfailed",
        "test_two_ways": "failed",
        "test_killed": "xfailed",
        "test_subtests[big]": "xfailed",
        "test_subtests": "xfailed",
        "test_passes": "failed",
    }, ran.stdout
    for results in ("run.jsonl", "run.xml", write("run.log", ran.stdout)):
        said = rankwise("triage", results)
        new = {group["cause"]: group["ranks"] for group in said["groups"] if group["status"] == "new"}
        assert new == {"MemoryError: out of memory": [0], "TypeError: bad argument": [1]}
        assert "unexpected-pass" in said.codes


def test_a_known_error_or_finding_hides_no_other():
    write(
        "test_a.py",
        """
        import time, pytest, torch, torch.distributed as dist

        pytestmark = pytest.mark.ranks(2, devices=["cpu"])

        def test_finding_that_raises(world):
            total = torch.ones(4)
            work = dist.all_reduce(total, async_op=True)
            total.add_(1)
            work.wait()

        def test_finding_that_the_backend_sees_too(world):
            dist.all_reduce(torch.ones(2 + 2 * world.rank))

        def test_deadlock(world):
            dist.recv(torch.ones(1), 1 - world.rank)

        def test_finding_and_assertion(world):
            dist.all_reduce(torch.ones(4, dtype=[torch.int32, torch.float32][world.rank]))
            assert world.size == 3

        def test_one_line_and_type(world):
            raise RuntimeError("out of memory" if world.rank == 0 else "illegal memory access")

        def test_later_on_another_rank(world):
            if world.rank == 0:
                raise MemoryError("out of memory")
            time.sleep(2)
            raise KeyError("late")
        """,
    )
    match = "out of memory|buffer-race|-mismatch|deadlock"
    write("known-failures.toml", f'[[failure]]\ntests = ["test_a.py"]\nissue = "#1"\nmatch = "{match}"')
    ran, statuses = run_pytest("--junitxml=run.xml")
    assert list(statuses.values()) == ["xfailed"] * 3 + ["failed"] * 3, ran.stdout
    for results in ("run.jsonl", "run.xml", write("run.log", ran.stdout)):
        new = [group["cause"] for group in rankwise("triage", results)["groups"] if group["status"] == "new"]
        assert [cause.removeprefix("AssertionError: ") for cause in new] == [
            "assert 2 == 3",
            "RuntimeError: illegal memory access",
            "KeyError: 'late'",
        ], results
