"""The cost of one more test, beside torch's MultiProcessTestCase, `torchrun -m pytest` and bare forks.

Every row is timed inside its pytest run, from the start of a test to the end of the last, after a few that
warm up. A figure is the median of interleaved rounds. All rows take about six minutes on two cores.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

BODIES = """
import pytest, torch, torch.distributed as dist
from torch import nn

def all_reduce(device):
    total = torch.ones(8, device=device)
    dist.all_reduce(total)
    assert total[0] == dist.get_world_size()

def point_to_point(device):
    value = torch.ones(8, device=device)
    dist.send(value, 1) if dist.get_rank() == 0 else dist.recv(value, 0)

def train(model, device):
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(4, 16, device=device)).sum().backward()
    optimizer.step()

def ddp(device):
    train(nn.parallel.DistributedDataParallel(nn.Linear(16, 16, device=device)), device)

def fsdp2(device):
    from torch.distributed.fsdp import fully_shard
    mesh = dist.init_device_mesh(device, (2,))
    train(fully_shard(nn.Linear(16, 16, device=device), mesh=mesh), device)

def sharded(device):
    from torch.distributed.tensor import Shard, distribute_tensor
    return distribute_tensor(torch.ones(8, 8), dist.init_device_mesh(device, (2,)), [Shard(0)])

def dtensor(device):
    assert (sharded(device) * 2).full_tensor().sum() == 128

def checkpoint(device):
    import torch.distributed.checkpoint as dcp
    dcp.save({"weight": sharded(device)}, checkpoint_id="checkpoint")
    dcp.load({"weight": sharded(device)}, checkpoint_id="checkpoint")

EIGHT = [all_reduce, all_reduce, point_to_point, point_to_point, ddp, fsdp2, dtensor, checkpoint]
"""

RANKWISE_TESTS = """
@pytest.mark.ranks({row.ranks}, reuse={row.reuse})
@pytest.mark.parametrize("body", {bodies})
def test_{number}(body, world):
    body(world.device.type)
"""

TORCHRUN = """
@pytest.fixture(scope="session", autouse=True)
def group():
    dist.init_process_group("gloo")
    yield
    dist.barrier()
    dist.destroy_process_group()
"""

TORCHRUN_TESTS = """
@pytest.mark.parametrize("body", {bodies})
def test_{number}(body):
    body("cpu")
"""

MULTI_PROCESS = """
from torch.testing._internal.common_distributed import MultiProcessTestCase

class TestIt(MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def in_group(self, body):
        dist.init_process_group("gloo", f"file://{self.file_name}", rank=self.rank, world_size=2)
        body("cpu")
        dist.destroy_process_group()
"""

MULTI_PROCESS_TESTS = """
for index, body in enumerate({bodies}):
    setattr(TestIt, f"test_{number}_{{index}}", lambda self, body=body: self.in_group(body))
"""

# No pytest in the ranks, no checks, no output and no supervisor. The parent is as warm as a template.
BARE_FORK = """
import gc, os, socket
from rankwise._torch.comm.stores import host_store
from rankwise._torch.forking import clear_trace_rules, import_slow_modules
from rankwise.launch.pages import use_huge_pages

import_slow_modules()
clear_trace_rules()
use_huge_pages()

def fork_rank(body, rank, size, port):
    if pid := os.fork():
        return pid
    try:
        torch.set_num_threads(1)
        store = dist.TCPStore("127.0.0.1", port)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
        body("cpu")
        if store.add("finished", 1) == size:
            store.set("exit", "")
        store.wait(["exit"])
        os._exit(0)
    finally:
        os._exit(1)
"""

BARE_FORK_TESTS = """
@pytest.mark.parametrize("body", {bodies})
def test_{number}(body):
    gc.freeze()
    store = host_store(socket.create_server(("127.0.0.1", 0)))
    pids = [fork_rank(body, rank, {row.ranks}, store.port) for rank in range({row.ranks})]
    assert not any([os.waitpid(pid, 0)[1] for pid in pids])
"""

# pytest hands each test to two kept forks, and logs the reports of one. No checks, no output, no time-outs.
BARE_REUSE = """
import gc, multiprocessing, pytest, torch, torch.distributed as dist
from _pytest.runner import runtestprotocol

forking = multiprocessing.get_context("fork")
lines = []

def serve(session, rank, line):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    items, config = {item.nodeid: item for item in session.items}, session.config
    while True:
        item, nextitem = map(items.get, line.recv())
        reports = runtestprotocol(item, log=False, nextitem=nextitem)
        line.send([config.hook.pytest_report_to_serializable(config=config, report=one) for one in reports])

def pytest_collection_finish(session):
    gc.freeze()
    for rank in range(2):
        ours, theirs = multiprocessing.Pipe()
        forking.Process(target=serve, args=(session, rank, theirs), daemon=True).start()
        theirs.close()
        lines.append(ours)

@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item, nextitem):
    hook = item.ihook
    hook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    for line in lines:
        line.send((item.nodeid, nextitem and nextitem.nodeid))
    first, second = [line.recv() for line in lines]
    assert [data["outcome"] for data in first + second] == ["passed"] * 6
    for data in first:
        report = hook.pytest_report_from_serializable(config=item.config, data=data)
        hook.pytest_runtest_logreport(report=report)
    hook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True
"""

CLOCK = """
import collections, json, os, pathlib, re, resource, time

timings = collections.defaultdict(list)

def pytest_runtest_logstart():
    global started
    started = time.perf_counter()

def pytest_runtest_logfinish(nodeid):
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    timings[re.search(r"::test_([0-9]+)", nodeid)[1]].append((started, time.perf_counter(), peak))

def pytest_unconfigure():
    if os.environ.get("RANK", "0") == "0":
        pathlib.Path("timings.json").write_text(json.dumps(timings))
"""

PYTEST = ("-m", "pytest", "-q", "-p", "no:cacheprovider")
TORCHRUN_FLAGS = (
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
)


class Harness(NamedTuple):
    arguments: tuple[str, ...]
    tests: str
    set_up: str = ""
    hooks: str = ""


HARNESSES = {
    "torch": Harness(PYTEST, MULTI_PROCESS_TESTS, MULTI_PROCESS),
    "torchrun": Harness((*TORCHRUN_FLAGS, *PYTEST), TORCHRUN_TESTS, TORCHRUN),
    "floor": Harness(PYTEST, BARE_FORK_TESTS, BARE_FORK),
    "bare": Harness((*PYTEST, "--capture=no"), TORCHRUN_TESTS, hooks=BARE_REUSE),
    "cpu": Harness((*PYTEST, "--rankwise-device=cpu"), RANKWISE_TESTS),
    "virtual": Harness((*PYTEST, "--rankwise-device=virtual"), RANKWISE_TESTS),
}


class Row(NamedTuple):
    work: str
    harness: str
    body: str
    warm: int
    timed: int
    """With none, the whole process is timed."""
    peer: str = ""
    ranks: int = 2
    reuse: bool = False
    suite: str = "further"
    """Rows with the same suite and harness share a pytest run, to save its start."""

    @property
    def name(self) -> str:
        return f"{self.work}/{self.harness}"


ROWS = [
    Row("all-reduce", "torch", "[all_reduce]", 0, 1),
    Row("all-reduce", "floor", "[all_reduce]", 3, 20, "all-reduce/torch"),
    Row("all-reduce", "cpu", "[all_reduce]", 3, 20, "all-reduce/torch"),
    Row("all-reduce", "virtual", "[all_reduce]", 3, 20, "all-reduce/torch"),
    Row("fsdp2", "torch", "[fsdp2]", 0, 1),
    Row("fsdp2", "floor", "[fsdp2]", 1, 6, "fsdp2/torch"),
    Row("fsdp2", "cpu", "[fsdp2]", 1, 6, "fsdp2/torch"),
    Row("fsdp2", "virtual", "[fsdp2]", 1, 6, "fsdp2/torch"),
    Row("reuse", "torchrun", "[all_reduce]", 20, 200),
    Row("reuse", "bare", "[all_reduce]", 20, 200, "reuse/torchrun"),
    Row("reuse", "cpu", "[all_reduce]", 20, 200, "reuse/torchrun", reuse=True),
    Row("reuse", "virtual", "[all_reduce]", 20, 200, "reuse/torchrun", reuse=True),
    Row("16-ranks", "floor", "[all_reduce]", 0, 3, ranks=16),
    Row("16-ranks", "cpu", "[all_reduce]", 0, 3, "16-ranks/floor", ranks=16),
    Row("64-ranks", "floor", "[all_reduce]", 0, 2, ranks=64),
    Row("64-ranks", "cpu", "[all_reduce]", 0, 2, "64-ranks/floor", ranks=64),
    Row("suite-of-eight", "torchrun", "EIGHT", 1, 0, suite="eight"),
    Row("suite-of-eight", "cpu", "EIGHT", 1, 0, "suite-of-eight/torchrun", suite="eight"),
]
LONG_SUITE = Row("1000-tests", "cpu", "[all_reduce]", 3, 1000)
"""Run only once, since it is set against its own beginning."""


class Timing(NamedTuple):
    start: float
    end: float
    peak_mib: float


def run_together(rows: list[Row]) -> tuple[dict[Row, list[Timing]], float]:
    """Each row's timed tests, and the seconds of the whole command."""
    harness = HARNESSES[rows[0].harness]
    tests = [
        harness.tests.format(row=row, number=number, bodies=f"{row.body} * {row.warm + row.timed}")
        for number, row in enumerate(rows)
    ]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_it.py").write_text("".join([BODIES, harness.set_up, *tests]))
        Path(folder, "conftest.py").write_text(CLOCK + harness.hooks)
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
        start = time.perf_counter()
        command = [sys.executable, *harness.arguments]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True)
        seconds = time.perf_counter() - start
        if done.returncode != 0:
            sys.exit(done.stdout.decode() + done.stderr.decode())
        timings = json.loads(Path(folder, "timings.json").read_text())
    timed = {row: timings[str(number)][row.warm :] for number, row in enumerate(rows)}
    return {row: [Timing(*test) for test in timed[row]] for row in rows}, seconds


def milliseconds_each(tests: list[Timing]) -> float:
    return 1000 * (tests[-1].end - tests[0].start) / len(tests)


def compare(rows: list[Row], rounds: int) -> None:
    runs = defaultdict(list)
    for row in rows:
        runs[row.suite, row.harness].append(row)
    costs = defaultdict(list)
    for _ in range(rounds):
        for together in runs.values():
            timings, seconds = run_together(together)
            for row, tests in timings.items():
                costs[row.name].append(milliseconds_each(tests) if row.timed else 1000 * seconds)
    for row in rows:
        cost, spread = statistics.median(costs[row.name]), costs[row.name]
        line = f"{row.name:24}{cost:8.1f} ms  ({min(spread):.1f} to {max(spread):.1f})"
        if row.peer in costs:
            ratio = cost / statistics.median(costs[row.peer])
            line += f"  1/{1 / ratio:.0f}" if ratio < 0.2 else f"  {ratio:.2f}x"
            line += f" of {row.peer}"
        if row.ranks > 2:
            line += f"  {cost / row.ranks:.1f} ms a rank"
        print(line, flush=True)


def show_drift(row: Row) -> None:
    tests = run_together([row])[0][row]
    for name, part in (("first", tests[:100]), ("last", tests[-100:])):
        cost, peak = milliseconds_each(part), part[-1].peak_mib
        print(f"{row.name:24}{cost:8.1f} ms  for the {name} 100, with pytest's process at {peak:.0f} MiB")


def main() -> None:
    known = [*ROWS, LONG_SUITE]
    parser = argparse.ArgumentParser(description=__doc__, epilog=" ".join(row.name for row in known))
    parser.add_argument("rows", nargs="*", help="names, or their beginnings; all by default")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    for name in options.rows:
        if not any(row.name.startswith(name) for row in known):
            parser.error(f"no row starts with {name}")
    beginnings = tuple(options.rows) or ("",)
    compare([row for row in ROWS if row.name.startswith(beginnings)], options.rounds)
    if LONG_SUITE.name.startswith(beginnings):
        show_drift(LONG_SUITE)


if __name__ == "__main__":
    main()
