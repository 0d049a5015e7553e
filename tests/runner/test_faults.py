"""Every way for rank 1 to go wrong, in one run, with a good test after each."""

import pytest

from tests.runner.suite import run_suite

FAULTS = {
    "assertion": ("assert world.size == 7", "rank-failed", "assert 2 == 7"),
    "pytest_fail": ("pytest.fail('on purpose')", "rank-failed", "on purpose"),
    "sys_exit": ("sys.exit(0)", "rank-failed", "SystemExit"),
    "segfault": ("ctypes.string_at(0)", "rank-crashed", "SIGSEGV"),
    "abort": ("os.abort()", "rank-crashed", "SIGABRT"),
    "sigkill": ("os.kill(os.getpid(), signal.SIGKILL)", "rank-crashed", "SIGKILL"),
    "sigterm": ("signal.raise_signal(signal.SIGTERM)", "rank-crashed", "SIGTERM"),
    "os_exit": ("os._exit(0)", "rank-crashed", "status 0"),
}

TEMPLATE = """
def test_{name}_while_peer_waits(world):
    if world.rank == 1:
        {line}
    meet()

def test_{name}_after_last_collective(world):
    meet()
    if world.rank == 1:
        {line}

def test_good_after_{name}(world):
    meet()
"""

OTHERS = """
import atexit

def test_skip_on_one_rank(world):
    if world.rank == 1:
        pytest.skip("not here")
    meet()

def test_skip_does_not_hide_a_late_failure(world):
    if world.rank == 0:
        pytest.skip("not here")
    time.sleep(2)
    raise ValueError("late")

@pytest.mark.ranks(4)
def test_same_error_everywhere(world):
    raise ValueError("shared")

def test_different_errors(world):
    meet()
    if world.rank == 0:
        raise KeyError("zero")
    raise ValueError("one")

def test_failure_while_peer_sleeps(world):
    assert world.rank == 0
    time.sleep(200)

def test_crash_in_an_exit_handler(world):
    if world.rank == 1:
        atexit.register(ctypes.string_at, 0)

@pytest.mark.ranks(timeout=1)
def test_timeout(world):
    if world.rank == 1:
        time.sleep(200)
    meet()

@pytest.mark.timeout(1)
def test_pytest_timeout(world):
    time.sleep(200)

@pytest.fixture
def barrier_at_the_end():
    yield
    dist.barrier()

def test_failure_before_a_teardown_that_communicates(world, barrier_at_the_end):
    assert world.rank == 0
    meet()

class TestCase(unittest.TestCase):
    def tearDown(self):
        dist.barrier()

    def test_failure_before_tear_down(self):
        self.assertEqual(self.world.rank, 0)
        meet()

@pytest.fixture
def bad_setup(world):
    assert world.rank == 0

def test_setup_error(bad_setup):
    meet()

@pytest.fixture
def bad_teardown(world):
    yield
    assert world.rank == 0

def test_teardown_error(bad_teardown):
    meet()

def test_own_error_that_mentions_a_connection(world):
    if world.rank == 0:
        pytest.skip("not here")
    raise ConnectionResetError("Connection closed by peer")

def test_own_error_in_gloos_words(world):
    if world.rank == 1:
        raise RuntimeError("data server: Connection closed by peer")

def test_own_error_in_gloos_words_beside_a_skip(world):
    if world.rank == 0:
        pytest.skip("not here")
    raise RuntimeError("data server: Connection closed by peer")
"""


@pytest.fixture(scope="module", params=[True, False], ids=["sanitized", "unsanitized"])
def run(request, tmp_path_factory):
    tests = [TEMPLATE.format(name=name, line=line) for name, (line, _, _) in FAULTS.items()]
    source = "".join([f"pytestmark = pytest.mark.ranks(2, sanitize={request.param})\n", *tests, OTHERS])
    return run_suite(tmp_path_factory.mktemp("faults"), source)


@pytest.mark.parametrize("when", ["while_peer_waits", "after_last_collective"])
@pytest.mark.parametrize("name", FAULTS)
def test_the_rank_at_fault_and_its_line_are_named(run, name, when):
    line, code, words = FAULTS[name]
    outcome = run[f"test_{name}_{when}"]
    [finding] = outcome.findings
    assert (outcome.status, finding.code, finding.ranks) == ("failed", code, (1,))
    assert words in finding.message
    assert [(at.rank, at.source) for at in finding.locations] == [(1, line)]
    assert run[f"test_good_after_{name}"].status == "passed"


def test_the_peers_lost_connection_is_a_footnote(run):
    outcome = run["test_assertion_while_peer_waits"]
    assert [rank.status for rank in outcome.ranks] == ["stopped", "failed"]
    assert "note: rank 0" in outcome.findings[0].details


def test_a_signal_comes_with_the_python_stack(run):
    assert "in test_segfault_while_peer_waits" in run["test_segfault_while_peer_waits"].findings[0].details


def test_a_skip_on_one_rank_skips_the_test(run):
    outcome = run["test_skip_on_one_rank"]
    assert (outcome.status, outcome.message) == ("skipped", "not here")


@pytest.mark.parametrize(
    ("name", "status", "ranks"),
    [
        ("skip_does_not_hide_a_late_failure", "failed", [(1,)]),
        ("own_error_that_mentions_a_connection", "failed", [(1,)]),
        ("own_error_in_gloos_words", "failed", [(1,)]),
        ("own_error_in_gloos_words_beside_a_skip", "failed", [(1,)]),
        ("same_error_everywhere", "failed", [(0, 1, 2, 3)]),
        ("different_errors", "failed", [(0,), (1,)]),
        ("failure_while_peer_sleeps", "failed", [(1,)]),
        ("crash_in_an_exit_handler", "failed", [(1,)]),
        ("failure_before_a_teardown_that_communicates", "failed", [(1,)]),
        ("setup_error", "error", [(1,)]),
        ("teardown_error", "error", [(1,)]),
        ("timeout", "failed", [(1,)]),
        ("pytest_timeout", "failed", [(0, 1)]),
    ],
)
def test_who_is_blamed(run, name, status, ranks):
    outcome = run[f"test_{name}"]
    assert (outcome.status, [finding.ranks for finding in outcome.findings]) == (status, ranks)


def test_a_unittest_failure_is_not_hidden_by_what_tear_down_does(run):
    [finding] = run["TestCase::test_failure_before_tear_down"].findings
    assert (finding.ranks, finding.message) == ((1,), "rank 1 failed: AssertionError: 1 != 0")


def test_a_time_out_shows_every_ranks_stack(run):
    [finding] = run["test_timeout"].findings
    assert finding.code == "timeout"
    assert "stack of rank 0" in finding.details
    assert "stack of rank 1" in finding.details
    assert finding.locations[0].source == "time.sleep(200)"


def test_pytest_counts_one_result_for_each_test(run):
    assert run.status == 1
    assert "28 failed, 8 passed, 1 skipped, 2 errors" in run.output
