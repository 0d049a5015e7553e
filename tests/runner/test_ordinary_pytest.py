"""What people expect of pytest still holds inside the ranks, forked or freshly started."""

import json
import re

import pytest
from junitparser import JUnitXml

from tests.runner.suite import run_suite, write_suite

SUITE = """
import logging, threading, warnings
import library

pytestmark = pytest.mark.ranks(2)
STATE = []
logging.getLogger("early").addHandler(logging.StreamHandler())

@pytest.fixture(autouse=True)
def automatic():
    STATE.append(os.getpid())

@pytest.fixture(scope="module")
def lock(world):
    return threading.Lock()

@pytest.mark.parametrize("value", [1, 2])
def test_fixtures(world, lock, value, tmp_path, record_property):
    assert STATE == [os.getpid()]
    assert not lock.locked()
    record_property("value", value)
    (tmp_path / "own").open("x").close()
    (world.tmp_path / str(world.rank)).touch()
    dist.barrier()
    assert sorted(os.listdir(world.tmp_path)) == ["0", "1"]
    assert library.by_rank(world.rank) == world.rank

def test_diff(world, capsys):
    print("mine")
    assert capsys.readouterr().out == "mine\\n"
    with capsys.disabled():
        print("said by", world.rank)
        logging.getLogger("early").error("logged by %d", world.rank)
    assert ["a", world.rank] == ["a", 0]

def test_long_output(world):
    print("first", "x" * 3_000_000, "\\x1b]0;title\\x07last", sep="\\n")
    assert world.rank == 0

def test_subtests(world, subtests):
    for i in range(3):
        with subtests.test(i=i):
            meet()
            assert i * world.rank != 1

def test_warning():
    warnings.warn("careful", FutureWarning)

@pytest.mark.filterwarnings("error::FutureWarning")
def test_warning_as_error():
    warnings.warn("careful", FutureWarning)

@pytest.mark.skipif(True, reason="never")
def test_skipif():
    os.abort()

@pytest.mark.xfail(strict=True)
def test_xfail_on_one_rank(world):
    assert world.rank == 0
    meet()

@pytest.mark.xfail(strict=True)
def test_strict_xpass():
    meet()

@pytest.mark.xfail(raises=KeyError)
def test_xfail_another_way(world):
    raise [KeyError, ValueError][world.rank]

@pytest.mark.xfail
def test_xfail_crash(world):
    os.abort()

@pytest.mark.ranks([1, 3])
class TestCases(unittest.TestCase):
    def setUp(self):
        self.total = torch.ones(())

    def test_sum(self):
        dist.all_reduce(self.total)
        self.assertEqual(self.total.item(), self.world.size)

    @unittest.expectedFailure
    def test_expected(self):
        self.assertNotEqual(self.world.rank, 0)
"""

LIBRARY = """\
def by_rank(rank):
    if rank == 0:
        return 0
    return 1

def never_called():
    return 2
"""

EXPECTED = {
    "test_fixtures[1]": "passed",
    "test_fixtures[2]": "passed",
    "test_diff": "failed",
    "test_long_output": "failed",
    "test_subtests(i=0)": "passed",
    "test_subtests(i=1)": "failed",
    "test_subtests(i=2)": "passed",
    "test_subtests": "failed",
    "test_warning": "passed",
    "test_warning_as_error": "failed",
    "test_skipif": "skipped",
    "test_xfail_on_one_rank": "xfailed",
    "test_strict_xpass": "failed",
    "test_xfail_another_way": "failed",
    "test_xfail_crash": "xfailed",
    "TestCases::test_sum[1rank]": "passed",
    "TestCases::test_sum[3ranks]": "passed",
    "TestCases::test_expected[1rank]": "xfailed",
    "TestCases::test_expected[3ranks]": "xfailed",
}


@pytest.fixture(scope="module", params=["forked", "fresh", "xdist"])
def run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    (folder / "library.py").write_text(LIBRARY)
    (folder / "pyproject.toml").write_text(
        f"[tool.rankwise]\nwarm-start = {str(request.param != 'fresh').lower()}"
    )
    options = ["--junitxml=junit.xml", "--cov=library", "--cov-report=json", "--rankwise-json=out.json"]
    options += ["-o", "junit_family=xunit1"]  # pytest warns of record_property in the other family.
    return run_suite(folder, SUITE, *options, *(["-n", "2"] if request.param == "xdist" else []))


def test_each_test_gets_the_result_that_pytest_would_give(run):
    assert {re.sub("['\"]", "", name): status for name, status in run.statuses.items()} == EXPECTED


def test_assertions_show_their_diff(run):
    assert "At index 1 diff: 1 != 0" in run["test_diff"].traceback


def test_output_is_labelled_by_rank(run):
    output = run["test_diff"].output
    for rank in (0, 1):
        assert f"[rank {rank}] said by {rank}\n" in output
        assert f"[rank {rank}] logged by {rank}\n" in output


def test_long_output_is_cut_in_the_middle_and_stays_text(run):
    output = run["test_long_output"].output
    assert re.search(r"(?s)\[rank 1\] first.*bytes of output cut.*\\x07last", output)
    assert len(run.output) < 500_000
    assert "\x07" not in run.output


def test_a_warning_of_every_rank_is_shown_once(run):
    assert re.search(r"test_it.py::test_warning\n.*FutureWarning: careful", run.output)
    assert ", 1 warning" in run.output


def test_junit_has_the_error_and_the_properties(run):
    cases = {case.name: case for suite in JUnitXml.fromfile(str(run.folder / "junit.xml")) for case in suite}
    assert "rank 1 failed" in cases["test_diff"].result[0].message
    assert cases["test_fixtures[2]"].tostring().count(b'<property name="value" value="2"') == 1


def test_coverage_counts_the_lines_of_every_rank(run):
    measured = json.loads((run.folder / "coverage.json").read_text())["files"]["library.py"]
    assert measured["missing_lines"] == [7]


def test_json_has_the_findings_of_failed_tests_only(run):
    document = json.loads((run.folder / "out.json").read_text())
    assert document["format"] == 1
    found = {(finding["severity"], finding["code"]) for finding in document["findings"]}
    assert found == {("error", "rank-failed"), ("warning", "nothing-checked")}


def test_selection_and_stopping(tmp_path):
    source = """
        @pytest.mark.ranks([1, 2, 3])
        def test_small(world):
            print("size", world.size)
            assert world.size != 2
    """
    first = run_suite(tmp_path, source, "-x", "-k", "not 1rank")
    assert first.statuses == {"test_small[2ranks]": "failed"}
    again = run_suite(tmp_path, None, "--lf", "-s")
    assert again.statuses == {"test_small[2ranks]": "failed"}
    assert again.output.count("[rank 1] size 2") == 1


def test_plain_tests_and_ranks_tests_keep_their_fixtures_apart(tmp_path):
    source = """
        @pytest.fixture(scope="module")
        def resource():
            yield
            with open("ended", "a") as file:
                file.write(__name__ + " ")

        def test_plain(resource):
            torch.ones(1, requires_grad=True).sum().backward()
            torch.ones(512, 512) @ torch.ones(512, 512)

        @pytest.mark.ranks(1)
        def test_on_ranks(resource):
            torch.set_num_threads(2)
            torch.ones(512, 512) @ torch.ones(512, 512)
    """
    write_suite(tmp_path, source, "test_next.py")
    assert run_suite(tmp_path, source).status == 0
    assert (tmp_path / "ended").read_text().split() == ["test_it"] * 2 + ["test_next"] * 2


def test_a_suite_without_ranks_tests_imports_no_torch(tmp_path):
    (tmp_path / "test_plain.py").write_text(
        "import sys\ndef test_it():\n    assert 'torch' not in sys.modules"
    )
    assert run_suite(tmp_path, device=None).statuses == {"test_it": "passed"}
