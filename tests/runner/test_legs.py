"""With a porting target among several devices, a whole suite runs on each, and the differences lead."""

import json
import subprocess
from xml.etree import ElementTree

import pytest
import torch

from rankwise.launch.family import descendants
from tests.runner.suite import pytest_command, run_suite, write_suite
from tests.support import is_running, outside_environment, run_command, wait_until

SUITE = """
DEVICE = torch.accelerator.current_accelerator()
SCALER = torch.amp.GradScaler()

def test_plain():
    assert torch.ones(1, device=DEVICE).device.type == ("cuda" if torch.cuda.is_available() else OTHER)

@pytest.mark.parametrize("size", [1, 2])
def test_hard_coded(size):
    torch.ones(size).cuda()

@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_guarded():
    pass

def test_scaled():
    assert SCALER.scale(torch.ones((), device=DEVICE)).item() > 1

def test_falls_to_the_cpu():
    torch.ones(2, device="cuda" if torch.cuda.is_available() else "cpu")

def test_needs_no_device():
    torch.ones(2)

def test_broken_everywhere():
    raise ValueError("wrong on both")

@pytest.mark.parametrize("kind", [DEVICE.type])
def test_named_after_its_device(kind):
    pass

class TestCase(unittest.TestCase):
    def test_parts(self):
        for part in range(2):
            with self.subTest(part=part):
                self.assertTrue(part or torch.cuda.is_available())

@pytest.mark.ranks(2)
def test_ranks(world):
    dist.all_reduce(torch.ones(2, device=DEVICE).to(torch.float8_e5m2))

@pytest.mark.ranks(2, devices=["cpu"])
def test_for_another_device():
    meet()
"""
VENDOR = 'format = 1\nkind = "acme"\nbackend = "accl"\nreduced-dtypes = ["float32"]\n'
LEDGER = """
[[failure]]
tests = ["test_it.py::test_ranks"]
issue = "https://example.com/issues/1"
match = "in a reduction"
devices = ["virtual-acme"]
"""
BOTH = "virtual-cuda,virtual-acme"


def make_project(folder):
    (folder / "acme.toml").write_text(VENDOR)
    (folder / "pyproject.toml").write_text('[tool.rankwise]\nvendors = ["acme.toml"]\n')


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("legs")
    make_project(folder)
    (folder / "known-failures.toml").write_text(LEDGER)
    write_suite(folder, "ONES = torch.ones(1).cuda()\ndef test_ones(): pass", "test_module.py")
    outputs = ("--rankwise-json=run.json", "--rankwise-html=run.html", "--junitxml=run.xml")
    return run_suite(folder, f"OTHER = 'acme'\n{SUITE}", *outputs, device=BOTH)


def test_every_test_runs_once_on_each_device(run):
    assert run.status == 1, run
    for test in ("test_plain", "test_ranks", "test_guarded"):
        assert [run[f"{test}[{name}]"].device for name in BOTH.split(",")] == BOTH.split(",")
    assert run["test_plain[virtual-acme]"].status == run["test_ranks[virtual-cuda]"].status == "passed"
    assert run["test_for_another_device"].status == "skipped"
    names = [case.get("name") for case in ElementTree.parse(run.folder / "run.xml").iter("testcase")]
    assert len(names) == len(set(names)) == 25
    assert "posing as ACME, not a GPU" in run.output


def test_the_differences_are_put_together_by_cause(run):
    found = {}
    for difference in json.loads((run.folder / "run.json").read_text())["differences"]:
        assert difference["verdicts"]["virtual-cuda"] == "passed"
        tests = " ".join(test.rpartition("::")[2] for test in difference["tests"])
        found[tests] = difference
    assert {tests: one["verdicts"]["virtual-acme"] for tests, one in found.items()} == {
        "test_hard_coded[1] test_hard_coded[2]": "failed",
        "test_scaled": "failed",
        "test_parts": "failed",
        "test_ones": "failed",
        "test_guarded": "skipped",
        "test_ranks": "xfailed",
    }
    first = next(iter(found.values()))
    assert first["cause"].startswith("error[hard-coded-device]")
    assert first["location"]["source"] == "torch.ones(size).cuda()"
    assert found["test_guarded"]["cause"] == "needs CUDA"
    assert ("NVIDIA" if torch.version.cuda else "CUDA") in found["test_ones"]["cause"]
    assert "GradScaler is for CUDA" in found["test_scaled"]["evidence"][0]


def test_a_pass_that_leaves_only_one_device_idle_gets_a_warning(run):
    warned = [name for name, one in run.outcomes.items() if "nothing-checked" in str(one.findings)]
    assert warned == ["test_falls_to_the_cpu[virtual-acme]"]
    assert "the test used virtual-cuda, but passed on virtual-acme without using" in run.output


def test_every_report_leads_with_them(run):
    heading = "differ between devices in 7 tests, for 6 causes"
    triaged = run_command("triage", "record.jsonl", "--markdown=run.md", cwd=run.folder)
    pages = [(run.folder / name).read_text() for name in ("run.html", "run.md")]
    for text in (run.output, triaged.stdout, *pages):
        assert -1 < text.find(heading) < text.index("wrong on both"), text


@pytest.mark.slow
def test_a_leg_that_dies_fails_its_test_and_the_run(tmp_path):
    make_project(tmp_path)
    source = """
    def test_dies():
        if not torch.cuda.is_available():
            os.kill(os.getpid(), signal.SIGKILL)

    def test_later():
        pass
    """
    run = run_suite(tmp_path, source, device="virtual-acme,virtual-cuda")
    assert run.status == 1
    assert run.statuses == {
        "test_dies[virtual-acme]": "failed",
        "test_dies[virtual-cuda]": "passed",
        "test_later[virtual-cuda]": "passed",
    }
    assert "pytest on virtual-acme was killed by signal 9" in run.output
    assert "1 of 4 tests did not run to their end" in run.output


@pytest.mark.slow
def test_selection_xdist_and_a_conftest_that_exits_on_one_device(tmp_path):
    make_project(tmp_path)
    source = "def test_one(): pass\ndef test_two(): torch.ones(1).cuda()"
    run = run_suite(tmp_path, source, "-n1", device=BOTH)
    assert sorted(run.statuses.values()) == ["failed", "passed", "passed", "passed"], run
    assert run_suite(tmp_path, None, "--lf", device=BOTH).statuses == {"test_two[virtual-acme]": "failed"}
    run = run_suite(tmp_path, None, "test_it.py::test_one[virtual-acme]", device=BOTH)
    assert (run.status, run.statuses) == (0, {"test_one[virtual-acme]": "passed"})
    (tmp_path / "conftest.py").write_text("import os, torch\ntorch.cuda.is_available() or os._exit(0)")
    run = run_suite(tmp_path, None, device=BOTH)
    assert run.status == 1
    assert "pytest on virtual-acme ended with status 0" in run.output


@pytest.mark.slow
def test_no_leg_outlives_pytest(tmp_path):
    make_project(tmp_path)
    write_suite(tmp_path, "def test_waits(): open('began', 'w').close(); time.sleep(200)")
    command = pytest_command(device=BOTH)
    with subprocess.Popen(command, cwd=tmp_path, env=outside_environment()) as process:
        wait_until((tmp_path / "began").exists)
        legs = descendants([process.pid])
        process.kill()
    assert legs
    wait_until(lambda: not any(map(is_running, legs)))


def test_a_porting_target_that_cannot_be_had_stops_plain_tests(tmp_path):
    (tmp_path / "pyproject.toml").write_text(
        '[tool.rankwise]\ndevice = "virtual-acme"\nvendors = ["gone.toml"]'
    )
    run = run_suite(tmp_path, "def test_plain(): pass", device=None)
    assert (run.status, "gone.toml: No such file" in run.output) == (4, True), run


@pytest.mark.slow
def test_torchs_harness_and_coverage_get_each_device(tmp_path):
    make_project(tmp_path)
    source = """
    from torch.testing._internal.common_cuda import PLATFORM_SUPPORTS_FLASH_ATTENTION
    from torch.testing._internal.common_utils import device_sleep, get_cycles_per_ms
    from torch.testing._internal.distributed._tensor.common_dtensor import DTensorTestBase, with_comms

    class TestMesh(DTensorTestBase):
        @unittest.skipUnless(PLATFORM_SUPPORTS_FLASH_ATTENTION, "needs flash attention")
        @with_comms
        def test_backend(self):
            device_sleep(self.device_type, int(get_cycles_per_ms(self.device_type)))
            dist.all_reduce(torch.ones(1, device=self.device_type))
            if torch.cuda.is_available():
                assert dist.get_backend() == "nccl"
            else:
                assert dist.get_backend() == "accl"
    """
    run = run_suite(tmp_path, source, "--cov=.", "--cov-fail-under=85", "--cov-report=json", device=BOTH)
    assert (run.status, list(run.statuses.values())) == (0, ["passed", "passed"]), run
    missing = json.loads((tmp_path / "coverage.json").read_text())["files"]["test_it.py"]["missing_lines"]
    lines = (tmp_path / "test_it.py").read_text().splitlines()
    assert [lines[number - 1].strip() for number in missing] == ["dist.all_reduce(torch.ones(2))"]
