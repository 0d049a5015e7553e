"""Probes that go wrong are told apart, and spoil no others."""

import json

import pytest
import torch

from rankwise.config.settings import Settings
from rankwise.devices.capability_names import check_capability_names
from rankwise.devices.conformance import PROBES
from rankwise.doctor import examination
from rankwise.records.capabilities import Capabilities, Capability
from rankwise.records.finding import FindingError
from rankwise.report.capability_table import capability_findings
from rankwise.session.device_choice import find
from rankwise.session.drivers.spawn import run_on_fresh_ranks
from rankwise.support.errors import UsageError
from tests.devices import faulty_probes
from tests.runner.suite import run_suite
from tests.support import run_command

CPU = find("cpu", Settings())


@pytest.mark.parametrize(
    ("fault", "support", "detail"),
    [
        ("abort", "crashes", "rank 1 was killed by SIGABRT"),
        ("leave", "crashes", "rank 1 exited with status 0"),
        ("abort_at_exit", "crashes", "as it exited"),
        ("hang", "hangs", "had not ended after 2 s"),
        ("refuse_on_one_rank", "unsupported", "NotImplementedError: not here"),
        ("miscount", "wrong", "got [1, 2, 3, 4] for [11, 12, 13, 14]"),
        ("spoil_the_next", "works", ""),
    ],
)
def test_a_fault_is_named_and_kept_to_itself(fault, support, detail):
    probes = {"fault": getattr(faulty_probes, fault), "after": PROBES["all_reduce"]}
    capabilities = examination.probe(CPU, 2, probes, seconds=2 if fault == "hang" else 60)
    assert [capability.support for capability in capabilities.probed] == [support, "works"]
    assert detail in capabilities["fault"].detail


def test_only_what_is_asked_for_is_probed_and_only_once(monkeypatch):
    monkeypatch.setattr(examination, "_known", {})
    asked = []

    def run(job):
        asked.extend(job.task.probes)
        return run_on_fresh_ranks(job)

    missing = examination.missing_capabilities(CPU, ["all_reduce", "streams"], run=run)
    assert missing == {"streams": "unsupported: the CPU is not an accelerator"}
    assert examination.missing_capabilities(CPU, ["all_reduce", "p2p"], run=run) == {}
    assert asked == ["all_reduce", "streams", "p2p"]


def test_a_project_s_defaults_do_not_make_a_capability_go_missing(tmp_path):
    source = """
    torch.set_default_dtype(torch.float64)
    torch.set_default_device("meta")

    @pytest.mark.ranks(2, requires=["all_gather", "p2p", "float16", "sparse_all_reduce"])
    def test_it():
        assert torch.get_default_dtype() == torch.float64
    """
    run = run_suite(tmp_path, source)
    assert run.statuses == {"test_it": "passed"}, run


def test_ranks_that_cannot_start_are_an_error_and_not_a_reason_to_skip():
    with pytest.raises(FindingError, match=r"(?i)no_such_backend"):
        examination.missing_capabilities(CPU, ["all_reduce"], backend="no_such_backend")


def test_a_backend_that_cannot_sum_is_an_error():
    probed = (
        Capability("all_reduce", "unsupported"),
        Capability("p2p", "hangs"),
        Capability("avg", "unsupported"),
    )
    findings = capability_findings(Capabilities(device="cuda", backend="nccl", ranks=2, probed=probed))
    assert [(each.code, each.severity) for each in findings] == [
        ("broken-backend", "error"),
        ("unsafe-feature", "warning"),
    ]


def test_names_are_understood_as_people_write_them():
    written = ["All-Reduce", " allreduce", "ReduceOp.AVG", torch.bfloat16, "bf16", "reduce_scatter_single"]
    assert check_capability_names(written) == ("all_reduce", "avg", "bfloat16", "reduce_scatter_tensor")
    assert check_capability_names("p2p, streams") == ("p2p", "streams")
    with pytest.raises(UsageError, match="did you mean 'all_to_all'"):
        check_capability_names(["all_too_all"])


def test_doctor_prints_a_table_and_json():
    run = run_command("doctor", "--device", "cpu", "-n", 3, "--json", "-", "p2p", "non_dense_all_reduce")
    assert run.returncode == 0, run.stderr
    assert ["p2p", "works"] in [line.split() for line in run.stderr.splitlines()]
    document = json.loads(run.stdout)
    assert (document["backend"], document["ranks"]) == ("gloo", 3)
    assert document["environment"]["torch"].startswith(torch.__version__.partition("+")[0])
    assert [each["support"] for each in document["capabilities"]] == ["works", "wrong"]
    assert [finding["code"] for finding in document["findings"]] == ["unsafe-feature"]


@pytest.mark.parametrize("arguments", [["-n", "0"], ["all_too_all"]])
def test_doctor_refuses_bad_usage_in_one_line(arguments):
    run = run_command("doctor", *arguments)
    assert (run.returncode, run.stdout, len(run.stderr.splitlines())) == (2, "", 1)
