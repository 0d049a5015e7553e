import pytest

from tests.harnesses.samples import run_sample


@pytest.fixture(scope="module", params=["forked", pytest.param("imported-anew", marks=pytest.mark.slow)])
def run(request, tmp_path_factory):
    folder, files = tmp_path_factory.mktemp("devices"), {"unit/test_it.py": "torch_devices.py"}
    if request.param == "forked":
        return run_sample(folder, files=files, device="virtual")
    settings = 'device = ["virtual", "cpu"]\nwarm-start = false'
    return run_sample(folder, "--import-mode=importlib", files=files, settings=settings, device=None)


def test_the_harness_sees_the_device(run):
    assert run.statuses == {
        "Sharded::test_trains": "passed",
        "Sharded::test_needs_three": "skipped",
        "Sharded::test_needs_nccl": "skipped",
        "Sharded::test_forgets_to_move": "failed",
        "Tensors::test_lazy": "passed",
        "Tensors::test_eager": "passed",
        "FourRanks::test_it": "passed",
        "MoreRanksThanDevices::test_it": "passed",
        "Continuous::test_sum": "passed",
        "GenericVIRTUAL::test_sum_virtual": "passed",
    }
    assert "imports the tests itself" not in run.output


def test_reports_name_the_device(run):
    assert run["Sharded::test_needs_three"].message == "it needs 3 virtual devices, and there are 2"
    outcome = run["Sharded::test_forgets_to_move"]
    assert (outcome.device, outcome.findings[0].code) == ("virtual", "device-mismatch")
