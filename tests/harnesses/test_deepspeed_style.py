import pytest

from tests.harnesses.samples import blame, journal, run_sample
from tests.runner.suite import run_suite

FILES = {"test_it.py": "deepspeed_style.py", "conftest.py": "deepspeed_conftest.py"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return run_sample(tmp_path_factory.mktemp("deepspeed"), files=FILES, device="virtual")


def test_verdicts(run):
    others = {name: status for name, status in run.statuses.items() if status != "passed"}
    assert len(run.statuses) == 22
    assert others == {
        "TestBasics::test_fails": "failed",
        "TestBasics::test_deadlock": "failed",
        "TestBasics::test_skips": "skipped",
        "TestBasics::test_expects_failure": "xfailed",
        "TestBasics::test_no_sizes": "failed",
        "TestBasics::test_marked_too": "failed",
        "TestBasics::test_sizes_not_in_a_list": "failed",
        "TestOwnRun::test_it": "failed",
        "test_hangs_after_the_ranks": "failed",
    }
    assert run["TestBasics::test_skips"].message == "not today"
    assert "cannot have a ranks marker" in run["TestBasics::test_marked_too"].message
    assert "one size or one list" in run["TestBasics::test_sizes_not_in_a_list"].message
    assert "Timeout" in run["test_hangs_after_the_ranks"].message


def test_failures_are_diagnosed(run):
    assert blame(run["TestBasics::test_fails"]) == ("rank-failed", (1,))
    assert blame(run["TestOwnRun::test_it"]) == ("rank-failed", (1,))
    assert "at world size 2" in run["TestBasics::test_fails"].traceback
    assert blame(run["TestBasics::test_deadlock"]) == ("deadlock", (0, 1))


def test_each_world_size_runs_on_all_its_ranks(run):
    assert sorted(journal(run, "sizes")) == ["0/1", "0/3", "1/3", "2/3"]


def test_fixtures_run_once(run):
    assert journal(run, "fixture") == ["10", "20"]


def test_ranks_are_reused_on_request(run):
    pids = journal(run, "pids")
    assert (len(pids), len(set(pids))) == (4, 2)


@pytest.mark.slow
@pytest.mark.parametrize(("setting", "status"), [("", "failed"), ("timeout = 300", "passed")])
def test_a_time_out_that_is_set_to_its_default_replaces_the_harnesses(tmp_path, setting, status):
    source = """
        class TestSlow:
            is_dist_test, world_size, exec_timeout = True, 1, 0.1

            def test_it(self):
                time.sleep(2)
    """
    (tmp_path / "pyproject.toml").write_text(f"[tool.rankwise]\n{setting}")
    assert run_suite(tmp_path, source).statuses == {"TestSlow::test_it": status}
