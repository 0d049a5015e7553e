"""Runs the programs in jobs/ under `rankwise exec`, offline and over loopback."""

import json
import os
import re
import socket
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support import outside_environment, run_command

JOBS = Path(__file__).with_name("jobs")
ISOLATION = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "PET_LOCAL_ADDR": "127.0.0.1",
    "WANDB_MODE": "disabled",
}


@dataclass
class Launched:
    folder: Path
    status: int
    output: str
    findings: list

    def __repr__(self):
        return self.output

    @property
    def errors(self):
        return [finding for finding in self.findings if finding["severity"] == "error"]

    def check_trained(self, job):
        for rank in range(2):
            evidence = self.folder / f"{job}.{rank}.evidence"
            assert evidence.exists(), self
            expected = {"device": f"cuda:{rank}", "ranks": 2, "steps": 3, "is_finite": True}
            assert json.loads(evidence.read_text()) == expected

    def check_errors(self, script, jobs):
        """There is one error for each job, at the line whose comment names the job and the code."""
        planted = []
        for line, text in enumerate(script.read_text().splitlines(), 1):
            if (mark := re.search(r"# (\w+): ([a-z-]+)$", text)) and mark[1] in jobs:
                planted.append((mark[2], line))
        assert len(planted) == len(jobs)
        found = []
        for error in self.errors:
            lines = {at["line"] for at in error["locations"] if Path(at["path"]).name == script.name}
            found.append((error["code"], next((line for _, line in planted if line in lines), None)))
        assert sorted(found, key=str) == sorted(planted, key=str), self
        assert self.status == 1, self


@pytest.fixture
def jobs():
    return JOBS


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture
def environment(tmp_path):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    caches = {
        name: str(tmp_path / "cache") for name in ("HF_HOME", "TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR")
    }
    return {**outside_environment(), **ISOLATION, **caches, "PATH": path, "PYTHONPATH": str(JOBS)}


@pytest.fixture
def launch(tmp_path, environment):
    def launch(*command, device="virtual-cuda"):
        report = tmp_path / "report.json"
        options = ["--device", device, "--json", report]
        ran = run_command("exec", *options, "--", *command, cwd=tmp_path, env=environment, timeout=900)
        output = ran.stdout + ran.stderr
        (tmp_path / "output.txt").write_text(output)
        assert report.exists(), output
        return Launched(tmp_path, ran.returncode, output, json.loads(report.read_text())["findings"])

    return launch
