"""`rankwise dry-run` without the seconds that a new interpreter takes."""

import atexit
import functools
import tempfile
import textwrap
from pathlib import Path

from rankwise.config.settings import Settings
from rankwise.dry.analysis.answer import describe, headline
from rankwise.dry.plan import DryRun
from rankwise.launch.crew import Terminal
from rankwise.launch.process.program import Program
from rankwise.session.device_choice import choose
from rankwise.session.drivers.templates import Templates
from rankwise.session.job import Job
from rankwise.session.rank.script import ScriptTask
from rankwise.session.supervisor.blame import judge
from rankwise.session.supervisor.relay import run_dry
from tests.support import Ran

PREAMBLE = """\
import os, sys, torch, torch.distributed as dist
from torch import nn
torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
device = torch.device(torch.accelerator.current_accelerator().type, int(os.environ["LOCAL_RANK"]))
dist.init_process_group()
rank, size = dist.get_rank(), dist.get_world_size()
"""


class DryRan(Ran):
    @property
    def answer(self):
        return self.result.answer

    @property
    def ranks(self):
        return [figures.rank for figures in self.answer.simulated]

    @property
    def words(self):
        return "\n".join([headline(self.answer), *describe(self.answer)])


@functools.cache
def _templates():
    templates = Templates(expected_jobs=100)
    atexit.register(templates.close)
    return templates


def dry_run_file(path, *arguments, size, device="virtual", timeout=240, **plan):
    plan = DryRun(**plan)
    device = choose(device, 1, Settings()).device
    task = ScriptTask(Program(str(path), tuple(map(str, arguments))))
    job = Job(task, device, size, init=False, is_script=True, timeout=timeout, dry=plan)
    result = run_dry(job, plan, _templates().for_job(device), Terminal(), None)
    return DryRan(result, judge(result))


def dry_run(source, *arguments, size=1, **options):
    """The source finds `device`, `rank` and `size` set, and the default group made."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "program.py")
        path.write_text(PREAMBLE + textwrap.dedent(source))
        return dry_run_file(path, *arguments, size=size, **options)
