"""A pass says what was looked at, and warns if that was nothing."""

import json
import re
import sys

import pytest

from tests.children.programs import program
from tests.runner.suite import run_suite
from tests.support import run_command, run_script

SUITE = """
import threading, types

pytestmark = pytest.mark.ranks(2)

def work(world):
    dist.all_reduce(torch.ones(2, device=world.device))

def test_works(world):
    work(world)

def test_device_alone(world):
    torch.ones(2, device=world.device).add_(1)

@pytest.mark.ranks(1)
def test_one_rank(): pass

@pytest.mark.ranks(sanitize={"nothing-checked": False})
def test_meant(): pass

@pytest.mark.ranks(devices="cpu", sanitize=False)
def test_not_watched(): pass

@pytest.mark.ranks(devices="auto")
def test_cpu_tensors_on_auto():
    meet()

def test_idle(): pass

def test_cpu_tensors():
    meet()

@pytest.mark.ranks(init=False)
def test_never_meet(world):
    torch.ones(2, device=world.device)

@pytest.mark.ranks(devices="auto")
def test_library():
    sys.modules["lightning"] = types.ModuleType("lightning")
    meet()

def test_library_runs_alone(world):
    sys.modules["accelerate"] = types.ModuleType("accelerate")
    torch.ones(2, device=world.device)

def test_skips():
    pytest.skip("no")

@pytest.mark.ranks(devices="xpu")
def test_has_no_device(): pass

def later(action):
    threading.Thread(target=lambda: (time.sleep(0.3), action())).start()

def test_thread_works(world):
    later(lambda: work(world))

def test_thread_exits():
    later(lambda: os._exit(3))

def test_thread_raises():
    later(lambda: 1 / 0)

def test_thread_misuses_a_collective():
    later(lambda: dist.all_reduce(torch.ones(4, 4)[:, 0]))

@pytest.mark.ranks(reuse=True)
def test_thread_exits_on_reused_ranks():
    later(lambda: os._exit(3))

@pytest.fixture(scope="module")
def server():
    stop = threading.Event()
    threading.Thread(target=stop.wait).start()
    yield
    stop.set()

@pytest.mark.ranks(reuse=True)
@pytest.mark.parametrize("turn", range(2))
def test_thread_of_a_fixture(world, server, turn):
    work(world)
"""

STRICT_SUITE = """
@pytest.mark.ranks(2)
def test_clean():
    meet()

@pytest.mark.ranks(2)
def test_idle(): pass

@pytest.mark.ranks(2)
def test_lost_result():
    table = torch.ones(2, 3)
    dist.all_reduce(table.t().contiguous())

@pytest.mark.ranks(2)
@pytest.mark.memory_budget("5MiB")
def test_measured():
    weights = torch.ones(2**20)

@pytest.mark.memory_budget("1GiB")
def test_plain():
    torch.ones(2**20)
"""

ON_THE_CPU = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
for _ in range(3):
    dist.all_reduce(torch.ones(2))
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("evidence")
    (folder / "pyproject.toml").write_text('[tool.rankwise]\ndevice = "virtual"')
    return run_suite(folder, SUITE, "--rankwise-json=out.json", device=None)


def codes(outcome):
    return [finding.code for finding in outcome.findings]


@pytest.mark.parametrize(
    "name",
    ["works", "device_alone", "one_rank", "meant", "not_watched", "cpu_tensors_on_auto", "thread_works"],
)
def test_no_warning(run, name):
    assert (run[f"test_{name}"].status, codes(run[f"test_{name}"])) == ("passed", [])


@pytest.mark.parametrize(
    ("name", "message", "hint"),
    [
        ("idle", "never communicated and never used the virtual device", "virtual-cuda"),
        ("cpu_tensors", "never used the virtual device", "use the device cpu"),
        ("never_meet", "never communicated", "joins the process group"),
        ("library_runs_alone", "never communicated", "accelerate does not know the device type virtual"),
        ("library", "never used the virtual device", "lightning does not know the device type virtual"),
    ],
)
def test_nothing_checked(run, name, message, hint):
    outcome = run[f"test_{name}"]
    [finding] = outcome.findings
    assert (outcome.status, finding.code, finding.severity) == ("passed", "nothing-checked", "warning")
    assert finding.message == f"the ranks {message}"
    assert hint in finding.hint


def test_the_closing_line_and_the_json_agree(run):
    checked = json.loads((run.folder / "out.json").read_text())["checked"]
    [line] = re.findall(r"rankwise: checked .*", run.output)
    assert checked["ranks"] == 37
    assert min(checked["calls"], checked["device_operators"]) >= 10
    assert {"communication (switched off)", "2 tests (skipped)"} < set(checked["not_checked"])
    assert line == (
        f"rankwise: checked 37 ranks, {checked['calls']} communication calls, "
        f"{checked['device_operators']} device operators; not checked: {', '.join(checked['not_checked'])}"
    )


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("exits", "rank-crashed"),
        ("raises", "rank-failed"),
        ("misuses_a_collective", "non-dense"),
        ("exits_on_reused_ranks", "rank-crashed"),
    ],
)
def test_a_thread_that_outlives_its_test_counts(run, name, code):
    assert (run[f"test_thread_{name}"].status, codes(run[f"test_thread_{name}"])) == ("failed", [code])


def test_a_kept_fixture_may_end_its_own_thread(run):
    assert [run[f"test_thread_of_a_fixture[{turn}]"].status for turn in range(2)] == ["passed", "passed"]


def test_strict_pytest_fails_on_each_kind_of_warning(tmp_path):
    run = run_suite(tmp_path, STRICT_SUITE, "--rankwise-strict")
    assert {name: (outcome.status, codes(outcome)) for name, outcome in run.outcomes.items()} == {
        "test_clean": ("passed", []),
        "test_idle": ("failed", ["nothing-checked"]),
        "test_lost_result": ("failed", ["lost-result"]),
        "test_measured": ("passed", []),
        "test_plain": ("failed", ["slack-budget"]),
    }
    assert run.status == 1


def test_a_strict_run_fails_and_says_what_it_checked(tmp_path):
    (tmp_path / "train.py").write_text(ON_THE_CPU)
    options = ["--device=virtual", "--strict", "--ignore=host-race", "--json=-"]
    done = run_command("run", *options, "train.py", cwd=tmp_path)
    report = json.loads(done.stdout)
    assert (done.returncode, [finding["code"] for finding in report["findings"]]) == (1, ["nothing-checked"])
    assert report["checked"] == {
        "ranks": 2,
        "calls": 6,
        "device_operators": 0,
        "not_checked": ["host-race (ignored)"],
    }
    assert done.stderr.splitlines()[-1] == (
        "rankwise: checked 2 ranks, 6 communication calls, 0 device operators; "
        "not checked: host-race (ignored)"
    )


@pytest.mark.slow
def test_exec_adds_up_its_worlds(tmp_path):
    (tmp_path / "train.py").write_text(program("join(start_world(agree)); join(start_world(agree, 3))"))
    options = ["--device=cpu", "--strict", "--json=-"]
    done = run_command("exec", *options, "--", sys.executable, "train.py", cwd=tmp_path)
    checked = json.loads(done.stdout)["checked"]
    assert (done.returncode, checked["ranks"], checked["calls"]) == (0, 5, 10)
    assert done.stderr.splitlines()[-1].startswith("rankwise: checked 5 ranks, 10 communication calls;")


@pytest.mark.slow
def test_exec_notices_ranks_that_never_form_a_world(tmp_path):
    line = f"for rank in 0 1; do RANK=$rank WORLD_SIZE=2 {sys.executable} -c 'import torch'; done"
    done = run_command("exec", "--device=virtual", "--strict", "--json=-", "--", "sh", "-c", line)
    [finding] = json.loads(done.stdout)["findings"]
    assert (done.returncode, finding["code"]) == (1, "nothing-checked")
    assert finding["message"] == "the ranks never communicated and never used the virtual device"


def test_the_worlds_that_a_rank_starts_are_counted():
    checked = run_script(program("join(start_world(agree))"), ranks=1).verdict.checked
    assert checked.calls == 4
