"""Lightning's Trainer and Fabric, unchanged. They start their ranks themselves."""

import pytest

from tests.support import run_command


@pytest.mark.parametrize(
    "names",
    [
        ["trainer_ddp", "trainer_fsdp"],
        ["fabric_ddp", "fabric_fsdp"],
        ["trainer_ddp_spawn", "fabric_ddp_spawn"],
    ],
    ids="+".join,
)
def test_strategies(launch, jobs, names):
    script = jobs / "lightning_strategies.py"
    launched = launch("python", script, *names)
    launched.check_errors(script, names)
    for name in names:
        launched.check_trained(name)


def test_a_script_that_starts_its_ranks_under_run_is_sent_to_exec(tmp_path, environment, jobs):
    arguments = ["-n1", "--device=virtual-cuda", jobs / "lightning_strategies.py", "fabric_ddp"]
    ran = run_command("run", *arguments, cwd=tmp_path, env=environment, timeout=900)
    assert ran.returncode == 1
    assert "with `rankwise exec -- python SCRIPT`" in ran.stderr
