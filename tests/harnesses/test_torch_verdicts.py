import pytest

from tests.harnesses.samples import blame, journal, run_sample


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verdicts")
    return run_sample(
        folder, "-W", "error:an error in pytest's process", files={"test_it.py": "torch_verdicts.py"}
    )


@pytest.mark.parametrize(
    ("test", "status", "message"),
    [
        ("Isolated::test_passes", "passed", ""),
        ("Isolated::test_mismatch_on_purpose", "passed", ""),
        ("Isolated::test_needs_gpus", "skipped", "at least 2"),
        ("Isolated::test_one_rank_skips", "skipped", "only here"),
        ("Isolated::test_expected_failure", "xfailed", ""),
        ("Isolated::test_known_failure", "xfailed", ""),
        ("Isolated::test_coroutine", "failed", "never runs"),
        ("Isolated::test_warns", "passed", ""),
        ("Isolated::test_forks", "passed", ""),
        ("SkipsOnAnError::test_it", "skipped", "not available"),
        ("Forked::test_it", "failed", ""),
        ("TestOfAnotherHarness::test_it", "failed", "SystemExit"),
        ("NeverSpawns::test_it", "failed", "_spawn_processes"),
        ("Swallows::test_it", "failed", "swallowed"),
        ("Exits::test_right", "passed", ""),
        ("Exits::test_any", "passed", ""),
        ("Exits::test_wrong", "failed", "the test expects 3"),
        ("SkippedContinuous::test_it", "skipped", "NCCL"),
    ],
)
def test_verdict(run, test, status, message):
    assert run[test].status == status
    assert message in run[test].message


@pytest.mark.parametrize(
    ("test", "code"),
    [
        ("Isolated::test_fails_while_the_peer_waits", "rank-failed"),
        ("Isolated::test_fails_after_the_last_collective", "rank-failed"),
        ("Isolated::test_segfault", "rank-crashed"),
        ("Isolated::test_leaves_quietly", "rank-crashed"),
        ("Isolated::test_exits_with_success", "rank-failed"),
        ("Isolated::test_over_budget", "over-budget"),
        ("Isolated::test_hangs", "timeout"),
        ("Isolated::test_skip_hides_no_failure", "rank-failed"),
        ("NeverRuns::test_it", "rank-failed"),
        ("Exits::test_still_fails", "rank-failed"),
        ("Continuous::test_3_fails", "rank-failed"),
    ],
)
def test_the_rank_at_fault_is_blamed(run, test, code):
    assert run[test].status == "failed"
    assert blame(run[test]) == (code, (1,))


def test_a_failure_has_its_line_and_its_output(run):
    outcome = run["Isolated::test_fails_while_the_peer_waits"]
    assert outcome.location.source == "self.assertEqual(self.rank, 0)"
    assert "[rank 1] about to check" in outcome.output


def test_the_sanitizer_watches(run):
    assert blame(run["Isolated::test_mismatch"]) == ("argument-mismatch", (0, 1))


def test_set_up_runs_once_and_the_body_on_every_rank(run):
    assert journal(run, "order") == ["class", "setUp", "body", "body", "body", "tearDown"]


def test_continuous_ranks_live_on_until_a_test_fails(run):
    first, second, after_failure = journal(run, "pids1")
    assert first == second != after_failure
    assert run["Continuous::test_4"].status == "passed"
