"""xdist workers and real devices. The stand-in only counts devices: with init=False no rank touches one."""

import pytest

from rankwise.devices.accelerator import Accelerator
from tests.runner.suite import run_suite

STAND_IN = """
from rankwise.devices import accelerator

accelerator.count_devices = lambda kind: 3
accelerator.backend_for = lambda kind: "nccl"
"""

SUITE = """
@pytest.mark.parametrize("turn", range(3))
@pytest.mark.parametrize("reuse", [pytest.param(r, marks=pytest.mark.ranks(reuse=r)) for r in (False, True)])
@pytest.mark.ranks([1, 2], init=False)
def test_has_its_device_to_itself(world, turn, reuse):
    visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    assert len(visible) == world.size and set(visible) <= {"4", "6", "7"}
    claim = f"device-{visible[world.device.index]}"
    os.mkdir(claim)
    time.sleep(0.2)
    os.rmdir(claim)

@pytest.mark.ranks(4)
def test_too_large(): pass
"""


@pytest.mark.slow
def test_workers_never_share_a_device(tmp_path):
    (tmp_path / "conftest.py").write_text(STAND_IN)
    run = run_suite(tmp_path, SUITE, "-n2", device="cuda", environment={"CUDA_VISIBLE_DEVICES": "4,6,7"})
    assert sorted(run.statuses.values()) == ["passed"] * 12 + ["skipped"]
    assert run["test_too_large"].message == "4 cuda devices are needed and this machine has 3"


def test_an_unknown_vendors_devices_are_not_divided():
    assert not Accelerator("novel", 4).can_be_divided
