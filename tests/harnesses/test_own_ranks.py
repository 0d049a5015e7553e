from tests.harnesses.samples import SUITES, journal, run_sample
from tests.support import run_command

SUMS = ["virtual:0 2.0", "virtual:1 2.0"]


def test_a_plain_test_s_children_get_the_device(tmp_path):
    run = run_sample(tmp_path, files={"test_it.py": "own_ranks.py"}, device="virtual")
    assert run.statuses == {"test_spawn": "passed"}
    assert sorted(journal(run, "sums")) == SUMS


def test_a_program_s_children_get_the_device_and_may_host_a_store(tmp_path):
    done = run_command("run", "-n", 1, "--device", "virtual", SUITES / "own_ranks.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert sorted((tmp_path / "sums.txt").read_text().splitlines()) == SUMS
