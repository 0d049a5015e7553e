"""Faults inside an installed package, on real ranks."""

import importlib
import subprocess
import sys

import pytest
import torch

import rankwise
from rankwise.memory import track
from tests.support import outside_environment, run_on_ranks


def load_kit(installed):
    sys.path.insert(0, installed)
    return importlib.import_module("kit")


def marks(finding):
    return [at.source.partition("# ")[2] for at in finding.locations]


def ready(world):
    x = torch.ones(1, device=world.device)
    torch.accelerator.synchronize()
    return x


def race_on_the_librarys_stream(world, installed):
    x = ready(world)
    load_kit(installed).add_one_aside(x)  # calls
    x.sum()  # reads


def race_on_the_users_stream(world, installed):
    x = ready(world)
    with torch.Stream(world.device):
        load_kit(installed).add_one(x)  # calls
    load_kit(installed).add_one(x)  # calls again


def on_virtual(program, installed, **options):
    return run_on_ranks(program, installed, ranks=1, device="virtual", **options)


def test_a_wait_that_only_a_library_can_add_is_a_warning(installed):
    (finding,) = on_virtual(race_on_the_librarys_stream, installed).findings
    assert finding.headline.startswith("warning[stream-race]")
    assert finding.message.endswith("the wait is missing in kit")
    assert marks(finding) == ["calls", "adds aside", "reads"]
    assert " kit/__init__.py:" in str(finding)


def test_it_is_an_error_in_ones_own_package(installed):
    (finding,) = on_virtual(race_on_the_librarys_stream, installed, packages={"kit"}).findings
    assert (finding.severity, marks(finding)) == ("error", ["adds aside", "reads"])


@pytest.mark.parametrize(("rule", "codes"), [("stream-race:kit", []), ("stream-race:other", ["stream-race"])])
def test_ignoring_one_package(installed, rule, codes):
    assert on_virtual(race_on_the_librarys_stream, installed, ignore=frozenset([rule])).codes == codes


def test_a_library_is_not_blamed_for_the_users_stream(installed):
    ran = on_virtual(race_on_the_users_stream, installed, ignore=frozenset(["stream-race:kit"]))
    (finding,) = ran.findings
    assert (finding.severity, marks(finding)) == ("error", ["calls", "adds", "calls again", "adds"])


def leave_out_a_wait(world, installed, how):
    kit, x = load_kit(installed), torch.ones(2, device=world.device)
    if how == "in a loop":
        handles = [kit.start_sum(x) for _ in range(2)]
    elif how == "before its next call":
        handles = [kit.start_sum(x)]
        kit.add_one(x)
    else:
        handles = []
        getattr(kit, how)(x)
    for handle in handles:
        handle.wait()


@pytest.mark.parametrize(
    ("how", "packages", "told"),
    [
        ("sum_and_halve", (), "warning[buffer-race]"),
        ("sum_and_forget", (), "warning[unwaited-work]"),
        ("sum_and_halve", ("kit",), "error[buffer-race]"),
        ("sum_and_forget", ("kit",), "error[unwaited-work]"),
        ("start_sum", (), "error[unwaited-work]"),
        ("in a loop", (), "error[buffer-race]"),
        ("before its next call", (), "error[buffer-race]"),
    ],
)
def test_a_handle_is_to_be_waited_for_by_whoever_has_it(installed, how, packages, told):
    (finding,) = run_on_ranks(leave_out_a_wait, installed, how, packages=set(packages)).findings
    assert finding.headline.startswith(told)
    assert finding.message.endswith("the wait is missing in kit") == told.startswith("warning")


def test_a_librarys_race_with_its_collective_is_no_error_on_the_virtual_device(installed):
    ran = run_on_ranks(leave_out_a_wait, installed, "sum_and_halve", device="virtual")
    assert {finding.severity for finding in ran.findings} == {"warning"}


def gather_unlike_shapes(world, installed):
    load_kit(installed).Engine().gather(torch.ones(1 + world.rank))  # calls


def test_a_mismatch_shows_the_librarys_call(installed):
    (finding,) = run_on_ranks(gather_unlike_shapes, installed).findings
    assert (finding.code, marks(finding)) == ("shape-mismatch", ["calls", "gathers"] * 2)
    assert [at.inside for at in finding.locations] == ["", "kit"] * 2


def gather_in_two_orders(world, installed, how):
    engine = load_kit(installed).Engine()
    rewards = {name: torch.ones(()) for name in ("ab" if world.rank else "ba")}
    if how == "at once":
        engine.gather(rewards)  # calls
    for name in rewards if how == "in a loop" else ():
        engine.gather(tensor=rewards[name])  # calls
    for name in rewards if how == "as batches" else ():
        engine.train(rewards[name])


@pytest.mark.parametrize("how", ["in a loop", "at once"])
def test_the_order_check_sees_through_a_wrapper(installed, how):
    (finding,) = run_on_ranks(gather_in_two_orders, installed, how).findings
    assert finding.headline.startswith("error[order-mismatch]")
    assert "'b' meets 'a'" in finding.message
    assert marks(finding)[:2] == ["calls", "gathers"]


def test_an_argument_that_is_not_sent_may_come_in_any_order(installed):
    assert run_on_ranks(gather_in_two_orders, installed, "as batches").codes == []


def test_a_mismatch_can_be_ignored_for_one_package(installed):
    ran = run_on_ranks(gather_in_two_orders, installed, "at once", ignore=frozenset(["order-mismatch:kit"]))
    assert ran.codes == []


def diverge(world, installed):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1 + world.rank)
    model(torch.ones(2)).sum().backward()
    load_kit(installed).step(optimizer)  # calls


def test_diverging_replicas_show_the_librarys_step(installed):
    (finding,) = run_on_ranks(diverge, installed).findings
    assert (finding.code, marks(finding)[:2]) == ("replica-divergence", ["calls", "steps"])


def load_onto_the_first_device(world, installed):
    torch.ones(1, device=world.device)
    load_kit(installed).load(world.device.type)  # calls


def test_a_wrong_device_shows_the_library_that_chose_it(installed):
    (finding,) = run_on_ranks(load_onto_the_first_device, installed, device="virtual").findings
    assert (finding.code, marks(finding)) == ("wrong-device", ["calls", "loads"])


def over_budget(world, installed):
    kit, x = load_kit(installed), torch.ones(1, device=world.device)
    with rankwise.ignore("over-budget:kit"), track("1MiB") as tracker:
        kit.loss(x)
    print(tracker.usage)
    with track("1MiB"):
        kit.loss(x)  # calls


@pytest.mark.parametrize("device", ["cpu", "virtual"])
def test_memory_has_a_row_for_each_line_of_the_library(installed, device):
    ran = run_on_ranks(over_budget, installed, ranks=1, device=device)
    (finding,) = [finding for finding in ran.findings if finding.code == "over-budget"]
    caller, *inside = marks(finding)
    assert (caller, sorted(inside)) == ("calls", ["multiplies", "normalises", "repeats"])
    assert all(at.note.startswith("2.0 MiB") for at in finding.locations[1:])
    assert ran.stdout.count(" > kit/__init__.py:") >= 3


SUITE = """
import kit, pytest, torch
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.common_fsdp import FSDPTestMultiThread

def ready():
    x = torch.ones(1, device="virtual")
    torch.accelerator.synchronize()
    return x

def read_early():
    host = ready().to("cpu", non_blocking=True)
    return host.sum()

def test_ignored():
    read_early()

class TestOnThreads(FSDPTestMultiThread):
    world_size = 2

    def test_ignored(self):
        read_early()

    def test_the_groups_own_race(self):
        model = fully_shard(torch.nn.Linear(4, 4).to("virtual:0"))
        model(torch.ones(2, 4, device="virtual:0")).sum().backward()

def test_own_package():
    x = ready()
    kit.add_one_aside(x)
    x.sum()

@pytest.mark.ranks(1, sanitize={"host-race": True})
def test_switched_back_on(world):
    read_early()
"""


@pytest.mark.slow
def test_the_settings_reach_plain_tests_and_threads(tmp_path, installed):
    (tmp_path / "pyproject.toml").write_text('[tool.rankwise]\npackages = ["kit"]\nignore = ["host-race"]')
    (tmp_path / "test_suite.py").write_text(SUITE)
    command = [sys.executable, "-m", "pytest", "--rankwise-device=virtual"]
    environment = {**outside_environment(), "PYTHONPATH": installed, "COLUMNS": "200"}
    output = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    assert "2 failed, 3 passed" in output, output
    assert "::test_own_package - RuntimeError: error[stream-race]" in output
    assert "::test_switched_back_on - error[host-race]" in output
    assert "the wait is missing in torch" in output
