from tests.harnesses.samples import run_sample
from tests.runner.suite import run_suite

FILES = {"test_it.py": "deepspeed_style.py", "conftest.py": "deepspeed_conftest.py"}

IMPORTS = """
import sys

def test_it():
    assert "torch" not in sys.modules
    assert ("rankwise.plugin.harnesses" in sys.modules) == {is_named}
"""


def test_with_no_device_named_a_harness_is_left_alone(tmp_path):
    run = run_sample(tmp_path, "-k", "test_device", files=FILES, device=None)
    assert run["TestBasics::test_device"].message == "the harness's own launcher"


def test_with_no_device_named_nothing_is_imported(tmp_path):
    (tmp_path / "test_it.py").write_text(IMPORTS.format(is_named=False))
    assert run_suite(tmp_path, device=None).statuses == {"test_it": "passed"}


def test_naming_the_cpu_imports_no_torch(tmp_path):
    (tmp_path / "test_it.py").write_text(IMPORTS.format(is_named=True))
    assert run_suite(tmp_path, device="cpu").statuses == {"test_it": "passed"}


def test_a_device_that_is_missing_is_an_error_and_not_a_skip(tmp_path):
    run = run_sample(tmp_path, "-k", "test_device", files=FILES, settings='device = "npu"', device=None)
    outcome = run["TestBasics::test_device"]
    assert (outcome.status, outcome.message) == ("error", "Failed: this machine has no npu device")
