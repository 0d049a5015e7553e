"""transformers, TRL and accelerate, unchanged."""

import subprocess
import sys

import pytest


def torchrun(port):
    return ["torchrun", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", port]


def accelerate_launch(port):
    return ["accelerate", "launch", "--multi_gpu", "--num_processes", 2, "--main_process_port", port]


def test_trainer(launch, jobs, port):
    script, names = jobs / "transformers_trainer.py", ["ddp", "lora", "moe", "fsdp2"]
    launched = launch(*torchrun(port), script, *names, "evaluates_alone")
    launched.check_errors(script, [*names, "evaluates_alone"])
    for name in names:
        launched.check_trained(name)


def test_trl(launch, jobs, port):
    script, names = jobs / "trl_trainers.py", ["sft", "dpo", "grpo", "gkd"]
    launched = launch(*accelerate_launch(port), script, *names)
    launched.check_errors(script, names)
    for name in names:
        launched.check_trained(name)


@pytest.mark.parametrize("script", ["test_ops", "test_sync", "test_script"])
def test_accelerates_own_tests_run_on_two_devices(script, jobs, tmp_path, environment, port):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-c",
        "/dev/null",
        "--rootdir",
        tmp_path,
        "-p",
        "no:cacheprovider",
    ]
    command += ["--rankwise-device", "virtual-cuda", "--noconftest", "-s", jobs / "accelerate_suite.py"]
    environment |= {"SCRIPT": script, "PORT": str(port)}
    ran = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert "1 passed" in ran.stdout
    for rank in range(2):
        assert f"rank {rank} of 2 ran on cuda:{rank}" in ran.stdout
