"""`rankwise reproduce`. The end-to-end test has a device bug."""

import pytest

from rankwise.investigate.reproduce import Reproduction, Trial
from rankwise.triage.causes import cause_from
from tests.triage.support import rankwise, write

SUITE = """
    import pathlib, pytest

    def test_passes(): pass
    def test_skipped(): pytest.skip("no device")

    @pytest.mark.known_failure("#1", "assert", flaky=True)
    def test_every_other_time():
        with open("runs", "a") as runs:
            assert runs.tell() % 2 == runs.write("x") - 1

    @pytest.mark.ranks(3)
    def test_last_rank(world):
        if world.size == 1:
            raise IndexError("no peer")
        assert world.rank < 2
"""


@pytest.mark.parametrize(
    ("test", "status", "words"),
    [
        ("test_a.py::test_passes", 0, "passed 2 of 2 runs: not reproduced"),
        ("test_a.py::test_every_other_time", 1, "flaky (1 of 2 runs failed)"),
        ("test_a.py::test_skipped", 2, "is skipped here: no device"),
        ("test_a.py::test_typo", 2, "pytest finds no test"),
        ("test_b.py::test_passes", 2, "is not a file"),
    ],
)
def test_plain_tests(test, status, words):
    write("test_a.py", SUITE)
    said = rankwise("reproduce", test, "--repeat", 2)
    assert (said.status, words in said.words) == (status, True), said.words


@pytest.mark.slow
def test_another_error_with_fewer_ranks_is_not_the_failure():
    write("test_a.py", SUITE)
    said = rankwise("reproduce", "test_a.py::test_last_rank", "--repeat", 1, "--device", "cpu,nothing")
    assert [(trial["ranks"], trial["result"]) for trial in said["trials"]] == [
        (3, "fails"),
        (1, "fails another way"),
        (2, "passes"),
        (3, "did not run"),
    ]
    assert said["conclusion"].startswith("fails on cpu with 3 ranks but not 2: a distributed bug;")


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--strict"]])
def test_a_warning_is_reproduced_only_by_a_strict_run(options):
    write("test_a.py", "import pytest\n@pytest.mark.ranks(2)\ndef test_alone(): pass")
    said = rankwise("reproduce", "test_a.py::test_alone", "--repeat", 1, "--device", "cpu,cpu", *options)
    assert (said.status, said["checked"]["ranks"]) == (len(options), 2), said.words
    assert said.words.splitlines()[-1].startswith("rankwise: checked 2 ranks, 0 communication calls")


@pytest.mark.slow
def test_a_world_size_that_another_harness_ignores_is_not_reported_as_tried():
    source = """
        from torch.testing._internal.common_distributed import MultiProcessTestCase

        class TestPair(MultiProcessTestCase):
            world_size = 2

            def setUp(self):
                super().setUp()
                self._spawn_processes()

            def test_first(self):
                assert self.rank == 0
    """
    write("test_a.py", source)
    said = rankwise("reproduce", "test_a.py::TestPair::test_first", "--repeat", 1, "--device", "cpu,nothing")
    assert [(trial["ranks"], trial["result"]) for trial in said["trials"][:2]] == [
        (2, "fails"),
        (1, "did not run"),
    ]
    assert "not a distributed" not in said["conclusion"]


@pytest.mark.parametrize(
    ("one_rank", "on_cpu", "conclusion"),
    [
        (
            "fails",
            "fails",
            "fails on xpu and cpu at any world size: neither a device bug nor a distributed one",
        ),
        (
            "passes",
            "fails",
            "fails on xpu and cpu with 2 ranks but not 1: a distributed bug, not a device one",
        ),
        ("passes", "passes", "and passes on cpu: a bug that needs both the device and several ranks"),
        ("fails another way", "did not run", "neither fewer ranks nor another device could be compared"),
    ],
)
def test_conclusions(one_rank, on_cpu, conclusion):
    trials = (
        Trial(device="xpu", ranks=2, result="fails", failures=3, runs=3),
        Trial(device="xpu", ranks=1, result=one_rank),
        Trial(device="cpu", ranks=2, result=on_cpu),
    )
    assert Reproduction(test="t", cause=cause_from("x"), trials=trials).conclusion.endswith(conclusion)
