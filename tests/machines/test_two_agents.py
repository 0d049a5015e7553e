"""Two agents stand for two machines: on loopback, or as root with TEST_IN_NAMESPACES=1, on two hosts."""

import base64
import json
import os
import pickle
import signal
import socket
import subprocess
import sys

import pytest

from rankwise._torch.comm.stores import host_store
from rankwise.records.record_file import read_record
from tests.runner.suite import write_suite
from tests.support import is_running, outside_environment, run_command, wait_until

SCRIPT = """\
import os, sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank, fault = dist.get_rank(), sys.argv[1]
total = torch.ones(3 if fault == "mismatch" and rank == 1 else 2)
dist.all_reduce(total)
print("sum", total[0].item(), "on", os.environ["GROUP_RANK"], os.environ["LOCAL_RANK"])
if fault == "deadlock":
    dist.recv(total, 1 - rank)
if fault == "wait":
    with open("pids", "a") as file:
        print(os.getpid(), file=file)
    time.sleep(300)
"""

SUITE = """
@pytest.mark.ranks([1, 2, 3])
def test_sum(world):
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total.item() == world.size
    assert os.environ["GROUP_RANK"] == str(int(world.rank == world.size - 1 > 0))

@pytest.mark.ranks(2)
def test_crash(world):
    if world.rank == 1:
        os.abort()
    meet()

@pytest.mark.ranks(2)
def test_deadlock(world):
    dist.recv(torch.ones(1), 1 - world.rank)

@pytest.mark.ranks(2, devices="virtual", reuse=True)
@pytest.mark.parametrize("turn", range(2))
def test_each_machine_has_its_own_first_device(world, turn):
    assert world.device.index == 0
    dist.all_reduce(torch.ones(1, device=world.device))
"""


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


@pytest.fixture
def namespaces():
    """Two, joined to each other and to nothing else; or none."""
    if not os.environ.get("TEST_IN_NAMESPACES"):
        yield []
        return
    names = [f"rankwise-{os.getpid()}-{machine}" for machine in (0, 1)]
    try:
        for name in names:
            ip(f"netns add {name}")
        ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for machine, name in enumerate(names):
            ip(f"-n {name} address add 192.0.2.{machine + 1}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        yield names
    finally:
        for name in names:
            ip(f"netns delete {name}")


@pytest.fixture
def endpoint(namespaces):
    if namespaces:
        return "192.0.2.1:29400"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


@pytest.fixture
def start(tmp_path, namespaces):
    started = []

    def start(*arguments):
        with open(tmp_path / f"{len(started)}.log", "w") as log:
            inside = ["ip", "netns", "exec", namespaces[len(started)]] if namespaces else []
            command = [*inside, sys.executable, "-m", *arguments]
            options = {"cwd": tmp_path, "env": outside_environment(), "stdout": log, "stderr": log}
            started.append(subprocess.Popen(command, **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def run_twice(start, tmp_path, endpoint):
    def run_twice(fault, *, ranks=(1, 1), static=True):
        (tmp_path / "job.py").write_text(SCRIPT)
        common = ["rankwise", "run", "--device=cpu", "--nnodes=2", f"--rdzv-endpoint={endpoint}"]
        own = [
            [f"-n{count}", f"--json={n}.json", *[f"--node-rank={n}"] * static]
            for n, count in enumerate(ranks)
        ]
        return [start(*common, *options, "job.py", fault) for options in own]

    return run_twice


def findings(folder, machine):
    return json.loads((folder / f"{machine}.json").read_text())["findings"]


def logs(folder):
    return "".join(path.read_text() for path in sorted(folder.glob("*.log")))


def test_a_script_runs_on_machines_of_different_sizes(run_twice, tmp_path):
    agents = run_twice("none", ranks=(1, 2), static=False)
    assert [agent.wait(120) for agent in agents] == [0, 0], logs(tmp_path)
    assert logs(tmp_path).count("sum 3.0") == 3
    assert logs(tmp_path).count("its report is on machine 0") == 1


@pytest.mark.parametrize(("fault", "code"), [("mismatch", "shape-mismatch"), ("deadlock", "deadlock")])
def test_a_fault_across_machines_is_reported_once(run_twice, tmp_path, fault, code):
    assert [agent.wait(120) for agent in run_twice(fault)] == [1, 1]
    assert [(finding["code"], finding["ranks"]) for finding in findings(tmp_path, 0)] == [(code, [0, 1])]
    assert findings(tmp_path, 1) == findings(tmp_path, 0)
    assert logs(tmp_path).count(f"error[{code}]") == 1


@pytest.mark.slow
@pytest.mark.parametrize(("lost", "number"), [(1, signal.SIGKILL), (0, signal.SIGKILL), (1, signal.SIGSTOP)])
def test_a_lost_machine_is_named_and_leaves_no_rank(run_twice, tmp_path, lost, number):
    agents, pids = run_twice("wait"), tmp_path / "pids"
    wait_until(lambda: pids.exists() and len(pids.read_text().split()) == 2)
    agents[lost].send_signal(number)
    assert agents[1 - lost].wait(120) == 1
    [finding] = findings(tmp_path, 1 - lost)
    assert finding["code"] == "machine-lost"
    assert finding["message"].startswith(f"machine {lost} ")
    agents[lost].send_signal(signal.SIGCONT)
    wait_until(lambda: not any(map(is_running, pids.read_text().split())))


def test_machines_that_are_cut_off_name_each_other(namespaces, run_twice, tmp_path):
    if not namespaces:
        pytest.skip("it needs network namespaces")
    agents, pids = run_twice("wait"), tmp_path / "pids"
    wait_until(lambda: pids.exists() and len(pids.read_text().split()) == 2)
    ip(f"-n {namespaces[1]} link set wire down")
    assert [agent.wait(120) for agent in agents] == [1, 1]
    for machine in (0, 1):
        assert findings(tmp_path, machine)[0]["message"].startswith(f"machine {1 - machine} ")
    assert not any(map(is_running, pids.read_text().split()))


@pytest.mark.slow
def test_pytest_under_torchrun_gives_one_report(start, tmp_path, endpoint):
    write_suite(tmp_path, SUITE)
    (tmp_path / "pyproject.toml").write_text("[tool.rankwise]\ndevice = 'cpu'")
    torchrun = ["torch.distributed.run", "--nnodes=2", "--nproc-per-node=1", f"--rdzv-endpoint={endpoint}"]
    tests = ["-m", "pytest", "--rankwise-record=record.jsonl", "--junitxml=junit.xml"]
    agents = [start(*torchrun, f"--node-rank={machine}", *tests) for machine in (0, 1)]
    assert [agent.wait(200) for agent in agents] == [1, 1]
    outcomes = read_record(tmp_path / "record.jsonl").outcomes
    failed = {o.test.partition("::")[2]: o.findings[0].code for o in outcomes if o.status != "passed"}
    assert failed == {"test_crash": "rank-crashed", "test_deadlock": "deadlock"}, logs(tmp_path)
    assert (tmp_path / "junit.xml").read_text().count("<testcase") == len(outcomes) == 7


def test_a_pickle_in_the_rendezvous_is_refused(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return type(tmp_path).mkdir, (tmp_path / "unpickled",)

    store = host_store(socket.create_server(("127.0.0.1", 0)))
    store.set("torch.rendezvous.none", base64.b64encode(pickle.dumps(MakesFolder())))
    (tmp_path / "job.py").touch()
    options = ["--nnodes=2", f"--rdzv-endpoint=127.0.0.1:{store.port}", "--rdzv-conf=is_host=0"]
    done = run_command("run", "--device=cpu", *options, "job.py", cwd=tmp_path)
    assert done.returncode == 2
    assert "not one of Rankwise's" in done.stderr
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--nnodes=2"], "need --rdzv-endpoint"),
        (["--nnodes=3:2"], "MIN:MAX"),
        (["--nnodes=2", "--rdzv_endpoint=127.0.0.1:http"], "HOST:PORT"),
        (["--nnodes=2", "--master-addr=127.0.0.1", "--node-rank=2"], "from 0 to 1"),
        (["--nnodes=2", "--rdzv-endpoint=127.0.0.1", "--rdzv-backend=etcd"], "c10d or static"),
        (["--max-restarts=-1"], "--max-restarts"),
    ],
)
def test_bad_flags(options, cause):
    done = run_command("run", *options, "-m", "this")
    assert done.returncode == 2
    assert cause in done.stderr
