"""A change in torch that blinds a checker fails the run. The changes are made to the real torch."""

import json
import textwrap

import pytest
import torch

from rankwise.config.settings import Settings
from rankwise.session.device_choice import find
from rankwise.session.drivers.canary import trials
from rankwise.support.cache import CACHE_VARIABLE
from tests.runner.suite import run_suite
from tests.support import outside_environment, run_command

RACE = """
def race():
    total = torch.ones(4)
    work = dist.all_reduce(total, async_op=True)
    total.add_(1)
    work.wait()
"""
SCRIPT = f"import torch, torch.distributed as dist\n{RACE}\ndist.init_process_group('gloo')\nrace()"
SUITE = f"{RACE}\n@pytest.mark.ranks(2)\ndef test_it():\n    race()"

COLLECTIVES_MOVE = """
import inspect
function = inspect.unwrap(torch.distributed.all_reduce)
moved = function.__code__.co_filename.replace("distributed_c10d", "_collectives")
function.__code__ = function.__code__.replace(co_filename=moved)
"""
A_NAME_IS_GONE = "del torch.distributed.Work.block_current_stream"
OTHER_SIGNATURES = """
def undocumented(method):
    return lambda *arguments, **keywords: method(*arguments, **keywords)

for name in ("allreduce", "broadcast"):
    setattr(torch.distributed.ProcessGroup, name, undocumented(getattr(torch.distributed.ProcessGroup, name)))
"""
# Every name is still there, so only a planted fault can tell.
BACKWARD_TAKES_ANOTHER_WAY = """
def backward(tensor, run=torch.autograd._engine_run_backward):
    run((tensor,), (torch.ones_like(tensor),), False, False, (), allow_unreachable=True, accumulate_grad=True)

torch.Tensor.backward = backward
"""


def with_changed_torch(folder, change):
    hooks = folder / "hooks"
    hooks.mkdir()
    (hooks / "sitecustomize.py").write_text(
        "from rankwise.support.importing import when_imported\n"
        f"def change(torch):\n{textwrap.indent(change, '    ')}\n"
        "when_imported('torch', change)\n"
    )
    return {**outside_environment(), "PYTHONPATH": str(hooks), CACHE_VARIABLE: str(folder / "cache")}


def run_script(folder, source, environment, *options):
    (folder / "train.py").write_text(source)
    done = run_command("run", "--device=cpu", "--json=-", *options, "train.py", cwd=folder, env=environment)
    return done.returncode, json.loads(done.stdout)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["virtual", "virtual-cuda"])
def test_every_planted_fault_is_found(device):
    every = [*trials.ANYWHERE, *trials.ON_A_VIRTUAL_DEVICE, trials.OF_A_BUDGET]
    assert dict(trials.run_trials(every, find(device, Settings()))) == dict.fromkeys(every)


@pytest.mark.slow
def test_a_silent_change_is_caught_by_the_canary_alone(tmp_path):
    environment = with_changed_torch(tmp_path, BACKWARD_TAKES_ANOTHER_WAY)
    status, report = run_script(tmp_path, "", environment, "-n1")
    [finding] = report["findings"]
    assert (status, finding["code"]) == (1, "instrument-crashed")
    assert finding["message"] == f"with torch {torch.__version__}, Rankwise cannot see lost-gradient"

    found = {path: path.stat().st_mtime_ns for path in tmp_path.glob("cache/*/*/*") if path.name != "lock"}
    assert {path.name for path in found} == {trial.code for trial in trials.ANYWHERE} - {"lost-gradient"}
    status, report = run_script(tmp_path, "", environment, "-n1", "--ignore=instrument-crashed")
    assert (status, report["findings"]) == (0, [])
    assert "lost-gradient (lost on this torch)" in report["checked"]["not_checked"]
    assert found == {path: path.stat().st_mtime_ns for path in found}


@pytest.mark.slow
def test_a_lost_check_that_is_ignored_is_listed_for_a_plain_tests_children(tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.rankwise]\nignore = ["instrument-crashed"]')
    (tmp_path / "child.py").write_text(
        "import torch.distributed as dist\n"
        "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)\n"
        "dist.barrier()"
    )
    source = "import subprocess\ndef test_it(): subprocess.run([sys.executable, 'child.py'], check=True)"
    run = run_suite(tmp_path, source, environment=with_changed_torch(tmp_path, BACKWARD_TAKES_ANOTHER_WAY))
    assert (run.status, "lost-gradient (lost on this torch)" in run.output) == (0, True), run


@pytest.mark.slow
def test_the_canary_names_the_check_that_is_lost_when_collectives_move(tmp_path):
    status, report = run_script(tmp_path, SCRIPT, with_changed_torch(tmp_path, COLLECTIVES_MOVE))
    messages = "\n".join(finding["message"] for finding in report["findings"])
    assert status == 1
    assert f"torch {torch.__version__} has no all_reduce in torch.distributed.distributed_c10d" in messages
    assert "buffer-race" in messages.partition("Rankwise cannot see")[2]


@pytest.mark.parametrize(
    ("change", "missing"),
    [
        (A_NAME_IS_GONE, "Work.block_current_stream"),
        pytest.param(COLLECTIVES_MOVE, "all_reduce in torch.distributed", marks=pytest.mark.slow),
    ],
    ids=["name", "file"],
)
def test_a_change_that_the_canary_has_not_seen_is_loud_too(tmp_path, change, missing):
    (tmp_path / "conftest.py").write_text(f"import torch\n{change}")
    outcome = run_suite(tmp_path, SUITE)["test_it"]
    [finding] = outcome.findings
    assert (outcome.status, finding.code) == ("failed", "instrument-crashed")
    assert f"with torch {torch.__version__}, the communication checks crashed" in finding.message
    assert missing in finding.message


@pytest.mark.slow
def test_no_check_depends_on_how_pybind_prints_signatures(tmp_path):
    (tmp_path / "conftest.py").write_text(f"import torch\n{OTHER_SIGNATURES}")
    assert [finding.code for finding in run_suite(tmp_path, SUITE)["test_it"].findings] == ["buffer-race"]


@pytest.mark.slow
def test_a_module_that_is_patched_late_is_loud_and_still_imports(tmp_path):
    source = """
        from rankwise.support.importing import when_imported

        saver = "torch.distributed.checkpoint.state_dict_saver"
        when_imported(saver, lambda module: delattr(module, "_save_state_dict"))

        @pytest.mark.ranks(1)
        def test_it():
            import torch.distributed.checkpoint
    """
    outcome = run_suite(tmp_path, source)["test_it"]
    assert [rank.status for rank in outcome.ranks] == ["passed"]
    assert (outcome.status, "_save_state_dict" in outcome.message) == ("failed", True)
