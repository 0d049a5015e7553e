"""The virtual device follows each rule, and the doctor shows where another device does not."""

import json
import os
import runpy
from dataclasses import replace
from importlib.metadata import version

import pytest
import torch
from click.testing import CliRunner

from rankwise.cli.commands import doctor
from rankwise.config.settings import Settings
from rankwise.devices.device import Device
from rankwise.doctor import prediction
from rankwise.doctor.rules import RULES, TOPICS
from rankwise.doctor.rules import rule as rule_module
from rankwise.session.device_choice import find, with_room_for
from rankwise.session.drivers.spawn import returned_values, run_on_fresh_ranks
from rankwise.session.job import Job
from rankwise.session.rank.function import FunctionTask
from rankwise.support.errors import UsageError
from tests.devices import faulty_probes
from tests.support import run_on_ranks


@pytest.mark.parametrize("device", ["virtual", pytest.param("virtual-cuda", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", RULES)
def test_the_virtual_device_follows_the_rule(name, device):
    seen = prediction.observe(RULES[name], find(device, Settings()), seconds=60)
    assert prediction.holds(RULES[name], seen), seen
    # A hang must be proved, and not waited for.
    assert "had not ended" not in seen.detail


def test_the_docs_page_is_current(pytestconfig):
    docs = pytestconfig.rootpath / "docs"
    assert (docs / "rules.md").read_text() == runpy.run_path(str(docs / "rules.py"))["page"](), "make docs"
    assert len(RULES) == sum(len(topic.rules) for topic in TOPICS)


def against_virtual(*arguments):
    arguments = ["--against", "virtual", *arguments]
    return CliRunner().invoke(doctor.command, arguments, catch_exceptions=False, standalone_mode=False)


def test_gloo_stands_in_for_a_device_that_differs(tmp_path):
    path = tmp_path / "rules.json"
    done = against_virtual("--device", "cpu", "--json", str(path), "Bitwise-Reduction,average", "item")
    assert done.return_value == 1, done.output
    written = json.loads(path.read_text())
    assert [(rule["name"], rule["agree"]) for rule in written["rules"]] == [
        ("bitwise_reduction", False),
        ("average", True),
        ("item", None),
    ]
    assert [finding["code"] for finding in written["findings"]] == ["prediction-differs"]
    for text in (version("torch"), "cpu      works", "virtual  raises: ValueError", "ProcessGroupNCCL.cpp"):
        assert text in done.output
    assert done.output.endswith("1 the same, 1 different, 1 untested\n")


def test_a_hang_on_the_other_device_is_bounded():
    hanging = replace(RULES["average"], probe=faulty_probes.hang)
    assert prediction.observe(hanging, find("cpu", Settings()), seconds=0.5).support == "hangs"


def test_another_error_than_the_rules_own_is_no_agreement():
    failing = replace(RULES["bitwise_reduction"], probe=faulty_probes.refuse_on_one_rank)
    seen = prediction.observe(failing, find("cpu", Settings()), seconds=60)
    assert seen.support == "unsupported"
    assert not prediction.holds(failing, seen)


def test_a_rule_for_more_devices_than_there_are_is_untested():
    one_gpu = Device("xpu", "xpu", "xccl", 1, is_real=True)
    trial = prediction.try_rule(RULES["average"], one_gpu, find("virtual", Settings()), seconds=60)
    assert (trial.agree, trial.observed.detail) == (None, "it needs 2 devices")


def test_ranks_that_share_a_gpu_each_pose_as_a_host():
    one_gpu = Device("cuda", "cuda", "nccl", 1, is_real=True)
    assert with_room_for(one_gpu, 1) == one_gpu

    def program():
        return os.environ["LOCAL_RANK"], os.environ["NCCL_HOSTID"]

    job = Job(FunctionTask.of(program), with_room_for(one_gpu, 2), 2, init=False, sanitize=False)
    assert returned_values(run_on_fresh_ranks(job)) == [("0", "rank0"), ("0", "rank1")]


def test_the_work_that_keeps_a_real_device_busy_is_bounded():
    def program(world):
        zeros = torch.zeros
        torch.zeros = lambda *shape, **options: zeros(*(min(size, 8) for size in shape), **options)
        rule_module.is_installed = lambda: False
        with torch.profiler.profile() as profile:
            rule_module.keep_busy(world)
        return sum(event.name == "aten::mm" and not event.cpu_parent for event in profile.events())

    ran = run_on_ranks(program, ranks=1, device="virtual")
    assert not ran.findings, ran
    assert 1 < ran.values[0] <= 301


@pytest.mark.skipif(torch.accelerator.is_available(), reason="there is a device to compare with")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "needs a real device to compare with, and this machine has no accelerator"),
        (["-n2"], "-n does not go with --against"),
        (["--device", "cpu", "avrage"], "average"),
        (["--device", "cpu", "item"], "none of these rules can be tried on cpu"),
    ],
)
def test_a_comparison_of_nothing_is_refused(arguments, message):
    with pytest.raises(UsageError, match=message):
        against_virtual(*arguments)
