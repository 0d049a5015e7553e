"""With a device named, what is found in the processes that an ordinary test starts fails that test."""

import pytest

from tests.children.programs import program
from tests.runner.suite import run_suite

pytestmark = pytest.mark.slow

SUITE = """
import subprocess
import programs

def start(how):
    return subprocess.run([sys.executable, "worlds.py", how], env={**os.environ, "PYTHONPATH": "/nowhere"})

def test_good():
    assert start("agree").returncode == 0

def test_takes_no_notice():
    start("both_receive")

def test_child_fails():
    start("fail").check_returncode()

def test_expects_a_failure():
    assert start("fail").returncode != 0

def test_forks_well():
    assert programs.join(programs.start_world(programs.agree)) == 0

def test_forks_and_takes_no_notice():
    programs.join(programs.start_world(programs.mix_dtypes))

@pytest.mark.ranks(2)
def test_on_ranks():
    meet()
"""

WORLDS = """
def fail(rank):
    assert rank == 0  # fault

assert torch.accelerator.device_count() == 2
sys.exit(join(start_world(globals()[sys.argv[1]])))
"""


def test_verdicts(tmp_path):
    (tmp_path / "worlds.py").write_text(program(WORLDS))
    (tmp_path / "programs.py").write_text(program(""))
    run = run_suite(tmp_path, SUITE, device="virtual")
    told = {name: [one.status, *(found.code for found in one.findings)] for name, one in run.outcomes.items()}
    assert told == {
        "test_good": ["passed", "nothing-checked"],
        "test_takes_no_notice": ["failed", "deadlock"],
        "test_child_fails": ["failed", "rank-failed"],
        "test_expects_a_failure": ["passed"],
        "test_forks_well": ["passed", "nothing-checked"],
        "test_forks_and_takes_no_notice": ["failed", "dtype-mismatch"],
        "test_on_ranks": ["passed", "nothing-checked"],
    }, run
    assert run["test_child_fails"].location.source.endswith("# fault")
    assert run["test_good"].findings[0].message == "the ranks never used the virtual device"
    assert "CalledProcessError" in run.output
    assert "each rank imports the tests itself" not in run.output


def test_a_finding_that_no_test_takes_fails_the_run(tmp_path):
    (tmp_path / "worlds.py").write_text(program("join(start_world(mix_dtypes))"))
    source = """
        import subprocess
        subprocess.run([sys.executable, "worlds.py"])

        @pytest.mark.ranks(2)
        def test_on_ranks():
            meet()
    """
    run = run_suite(tmp_path, source)
    assert (run.status, run.statuses) == (1, {"test_on_ranks": "passed"}), run
    assert "error[dtype-mismatch]" in run.output
