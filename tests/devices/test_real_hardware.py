"""What only real hardware would show, each against the closest stand-in."""

import os
import subprocess
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from rankwise.config.settings import Settings
from rankwise.devices import accelerator
from rankwise.devices.accelerator import Accelerator
from rankwise.devices.device import Device
from rankwise.session import device_choice
from rankwise.session.drivers.spawn import returned_values, run_on_fresh_ranks
from rankwise.session.job import Job
from rankwise.session.rank.function import FunctionTask
from rankwise.session.supervisor.blame import judge
from tests.runner.suite import run_suite
from tests.support import is_running, run_on_ranks, wait_until

needs_no_gpu = pytest.mark.skipif(torch.accelerator.is_available(), reason="it stands in for the GPU")


@pytest.fixture
def counted(monkeypatch):
    """Devices that can be counted and no more, as when the driver is too old for torch."""

    def pose(kind, backend):
        monkeypatch.setattr(accelerator, "registered_kind", lambda: kind)
        monkeypatch.setattr(accelerator, "count_devices", lambda kind: 2)
        monkeypatch.setattr(accelerator, "backend_for", lambda kind: backend)

    return pose


@needs_no_gpu
def test_auto_passes_over_a_driver_that_does_not_start(counted):
    counted("cuda", "nccl")
    choice = device_choice.choose("auto", 2, Settings())
    assert choice.device.name == "virtual"
    assert choice.reason.startswith("the cuda driver does not start (")
    assert device_choice.choose("cuda", 2, Settings()).device.is_real


def test_auto_takes_a_driver_that_starts(counted, monkeypatch):
    counted("cuda", "nccl")
    monkeypatch.setattr(accelerator, "driver_fault", lambda kind: None)
    assert device_choice.choose("auto", 2, Settings()).device == Device("cuda", "cuda", "nccl", 2, True)


def test_auto_passes_over_a_device_that_its_backend_cannot_serve(counted):
    counted("mps", dist.get_default_backend_for_device("mps"))
    choice = device_choice.choose("auto", 1, Settings())
    assert (choice.device.name, choice.reason) == ("virtual", "gloo cannot communicate tensors on mps")


def test_a_lease_on_rocm_goes_by_the_variable_that_rocm_reads(monkeypatch):
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "5,6,7")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2")
    assert Accelerator("cuda", 3).environment_for([1]) == {"CUDA_VISIBLE_DEVICES": "1"}
    monkeypatch.setattr(torch.version, "hip", "7.0")
    for name, value in Accelerator("cuda", 3).environment_for([0, 2]).items():
        monkeypatch.setenv(name, value)
    assert torch.cuda._parse_visible_devices() == [5, 7]


def test_intel_gpus_are_leased_whole_when_torch_leaves_one_out(monkeypatch, tmp_path):
    source = Path(__file__).parents[1] / "staging" / "level_zero_stand_in.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", tmp_path / "libze_loader.so.1", source], check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.delenv("ZE_AFFINITY_MASK", raising=False)
    monkeypatch.setattr(accelerator, "_level_zero_gpus", accelerator._level_zero_gpus.__wrapped__)
    assert Accelerator("xpu", 3).environment_for([1]) == {"ZE_AFFINITY_MASK": "1"}
    assert not Accelerator("xpu", 2).can_be_divided
    assert Accelerator("xpu", 2).environment_for([0, 1]) == {}


BESIDE_A_GPU = """
import torch
from rankwise.devices import accelerator

accelerator.registered_kind = lambda: "cuda"
accelerator.count_devices = lambda kind: 1
"""


@pytest.mark.slow
@needs_no_gpu
def test_virtual_and_a_real_gpu_never_meet_in_one_process(tmp_path):
    source = """
    def test_ordinary():
        assert not hasattr(torch, "virtual")
        assert os.environ["CUDA_VISIBLE_DEVICES"] == "3"

    @pytest.mark.ranks(1)
    def test_on_ranks(world):
        assert world.device.type == "virtual"
        assert torch.cuda._parse_visible_devices() == []
    """
    (tmp_path / "stand_in.py").write_text(BESIDE_A_GPU)
    run = run_suite(
        tmp_path, source, "-pstand_in", device="virtual", environment={"CUDA_VISIBLE_DEVICES": "3"}
    )
    assert run.statuses == {"test_ordinary": "passed", "test_on_ranks": "passed"}, run


def test_a_late_failure_on_the_device_fails_its_own_test():
    def program(world):
        def fail(device=None):
            raise RuntimeError("device-side assert triggered")

        torch.ones(1, device=world.device)
        torch.accelerator.synchronize = fail

    ran = run_on_ranks(program, ranks=1, device="virtual", reuse=True)
    assert ran.codes == ["rank-failed"], ran
    assert "device-side assert" in ran.findings[0].message
    assert not ran.result.reusable


def test_a_rank_is_not_finished_before_its_last_collective(tmp_path):
    def program(world):
        total = torch.ones(1, device=world.device)
        dist.all_reduce(total)
        if world.rank == 0:
            synchronize = torch.accelerator.synchronize
            torch.accelerator.synchronize = lambda *device: (synchronize(*device), print(arrived.exists()))
        else:
            time.sleep(0.3)
            arrived.touch()
        dist.all_reduce(total, async_op=True)

    arrived = tmp_path / "arrived"
    ran = run_on_ranks(program, device="virtual", sanitize=False)
    assert not ran.findings, ran
    assert "True" in ran.stdout
    assert "False" not in ran.stdout


def _on_posing_xpu(program, **options):
    """The ranks can make a group for the device, with gloo, and can put no tensor there."""
    job = Job(_PosingTask(FunctionTask.of(program)), Device("xpu", "xpu", "gloo", 2, True), 2, **options)
    result = run_on_fresh_ranks(job)
    assert not judge(result).findings
    return returned_values(result)


class _PosingTask:
    def __init__(self, task):
        self.task = task

    def prepare(self, rank):
        torch.accelerator.set_device_index = lambda device: None
        dist.Backend.register_backend("as_fsdp_does", bool, devices=["cpu"])
        self.task.prepare(rank)

    def run(self, rank):
        self.task.run(rank)


def test_the_default_group_has_a_default_backend_on_xpu():
    def program():
        return [group._has_hooks() for group in (dist.group.WORLD, dist.new_group([0, 1]))]

    assert _on_posing_xpu(program, sanitize=False) == [[False, False]] * 2


def test_a_finished_rank_stays_for_its_peers_on_a_gpu_with_no_watcher(tmp_path):
    def program(world):
        told = tmp_path / "pid"
        if world.rank == 0:
            (tmp_path / "draft").write_text(str(os.getpid()))
            return (tmp_path / "draft").rename(told).exists()
        wait_until(told.exists)
        time.sleep(2)
        return is_running(int(told.read_text()))

    assert _on_posing_xpu(program, sanitize=False) == [True, True]
