"""Lightning's Trainer and Fabric, unchanged. They start their ranks themselves."""

import pytest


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
