"""Quick ways to run code on real ranks. They share one warm template for each device."""

import os
import subprocess
import sys
import tempfile
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from rankwise.config.settings import Settings
from rankwise.launch.process.program import Program
from rankwise.session.device_choice import choose
from rankwise.session.drivers.spawn import returned_values, run_on_fresh_ranks
from rankwise.session.job import Job
from rankwise.session.rank.function import FunctionTask
from rankwise.session.rank.script import ScriptTask
from rankwise.session.supervisor.blame import Verdict, judge
from rankwise.session.supervisor.result import Result

IS_OLD_TORCH = torch.__version__ < "2.13"


@dataclass
class Ran:
    result: Result
    verdict: Verdict

    @property
    def findings(self):
        return self.verdict.findings

    @property
    def codes(self):
        return [finding.code for finding in self.findings]

    @property
    def values(self):
        return returned_values(self.result)

    @property
    def sources(self):
        """The text of every line that a finding points at."""
        return [at.source for finding in self.findings for at in finding.locations]

    @property
    def stdout(self):
        return self.result.transcript.text("stdout")

    def __repr__(self):
        return "\n".join([*map(str, self.findings), self.stdout, self.result.transcript.text("stderr")])


def _run(task, ranks, device, options):
    settings = options.pop("settings", Settings())
    job = Job(task, choose(device, ranks, settings).device, ranks, **{"timeout": 120, **options})
    result = run_on_fresh_ranks(job)
    return Ran(result, judge(result))


def run_on_ranks(function, *arguments, ranks=2, device="cpu", **options):
    """Like `rankwise.spawn`, but gives the findings. `options` are `settings` and those of `Job`."""
    return _run(FunctionTask.of(function, *arguments), ranks, device, options)


def run_script(source, *arguments, ranks=2, device="cpu", **options):
    """Like `rankwise run`, without the seconds that a new interpreter takes."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "program.py")
        path.write_text(textwrap.dedent(source))
        task = ScriptTask(Program(str(path), arguments))
        return _run(task, ranks, device, {"init": False, "is_script": True, **options})


def outside_environment():
    """This process's environment, without what would tell a child pytest that it is an xdist worker."""
    return {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}


def run_command(*arguments, **options):
    """The real `rankwise` command."""
    command = [sys.executable, "-m", "rankwise", *map(str, arguments)]
    options = {"env": outside_environment(), "timeout": 240, **options}
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
