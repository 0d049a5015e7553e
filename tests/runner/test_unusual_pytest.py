"""Rarer options, plugins and habits change no verdict."""

import pytest

from tests.runner.suite import run_suite, write_suite

RERUNNING_PLUGIN = """
from _pytest.runner import runtestprotocol

def pytest_runtest_protocol(item, nextitem):
    runtestprotocol(item, log=False)
    runtestprotocol(item, nextitem=nextitem)
    return True
"""

SUITE = '''
import multiprocessing
from unittest import mock

pytestmark = pytest.mark.ranks(2, timeout=60)
TRIES = []

def helper():
    """
    >>> dist.get_world_size()
    2
    """

def test_flaky(world):
    TRIES.append(1)
    assert world.rank == 0 or len(TRIES) > 1

@pytest.mark.parametrize("last", ["b-c", "c"])
@pytest.mark.parametrize("first", ["a", "a-b"])
def test_same_id(first, last):
    assert (first, last) != ("a", "b-c")

def test_fork():
    if (child := os.fork()) == 0:
        sys.exit(3)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3

@pytest.mark.ranks(1)
def test_terminated_workers():
    context = multiprocessing.get_context("fork")
    for _ in range(20):
        ready = context.Event()
        worker = context.Process(target=lambda: (ready.set(), time.sleep(100)))
        worker.start()
        ready.wait()
        worker.terminate()
        worker.join()

def test_patched_os(monkeypatch):
    monkeypatch.setattr(os, "write", mock.Mock())
    monkeypatch.setattr(os, "getpid", mock.Mock())

def test_odd_properties(record_property):
    for value in ({(1, 2): 3}, 10**30, float("nan"), torch.ones(2)):
        record_property("value", value)

@pytest.fixture(scope="module")
def kept():
    yield
    raise OSError("cannot clean up")

@pytest.mark.ranks(1, reuse=True)
@pytest.mark.parametrize("turn", [1, pytest.param(2, marks=pytest.mark.skip)])
def test_reusing(kept, turn):
    pass
'''


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unusual")
    (folder / "conftest.py").write_text(RERUNNING_PLUGIN)
    options = ["--doctest-modules", "-p", "no:debugging", "-p", "no:cacheprovider", "--capture=sys"]
    return run_suite(folder, SUITE, *options)


@pytest.mark.parametrize(
    "name",
    ["test_it.helper", "test_fork", "test_terminated_workers", "test_patched_os", "test_odd_properties"],
)
def test_correct_tests_pass(run, name):
    if name == "test_it.helper" and pytest.version_tuple < (8,):
        pytest.skip("pytest 7 does not give a module's marks to its doctests")
    assert run[name].status == "passed"


def test_no_plugin_reruns_a_test_on_one_rank(run):
    assert run["test_flaky"].status == "failed"


def test_tests_with_the_same_id_are_told_apart(run):
    assert run.output.count("FAILED test_it.py::test_same_id[a-b-c]") == 1


def test_an_error_in_a_fixture_that_reused_ranks_still_hold_fails_the_run(run):
    assert "reused rank 0 exited with status 1" in run.output
    assert "cannot clean up" in run.output


def test_ranks_that_import_for_themselves_serve_strict_warnings_and_rewritten_ids(tmp_path):
    (tmp_path / "pyproject.toml").write_text("[tool.rankwise]\nwarm-start = false")
    write_suite(tmp_path, "@pytest.mark.xdist_group('g')\n@pytest.mark.ranks(1)\ndef test_it(): pass")
    run = run_suite(tmp_path, None, "-W", "error", "-n", "1", "--dist=loadgroup", "--", "test_it.py")
    assert list(run.statuses.values()) == ["passed"]


def test_pytester_runs_ranks_tests_in_process_with_any_options(tmp_path):
    source = """
import pytest

pytest_plugins = ["pytester"]

@pytest.mark.parametrize(
    ("options", "status"),
    [("--runxfail", 1), ("--runxfail --setup-only", 0), ("-p no:terminal -p no:capture -p no:tmpdir", 0)],
)
def test_inner(pytester, options, status):
    pytester.makepyfile("import pytest\\n@pytest.mark.xfail\\n@pytest.mark.ranks(1)\\ndef test_it(): 1/0")
    assert pytester.runpytest_inprocess("--rankwise-device=cpu", *options.split()).ret == status
"""
    (tmp_path / "test_outer.py").write_text(source)
    assert list(run_suite(tmp_path).statuses.values()) == ["passed"] * 3
