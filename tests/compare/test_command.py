"""The real command, and the file that carries a reference."""

import json
import pickle

import msgspec
import pytest

from rankwise.cli import main
from rankwise.compare.recording import RankRecording, RunConditions
from rankwise.compare.reference import Reference, save_reference
from rankwise.records.gaps import Gaps
from rankwise.records.record_file import read_record
from tests.support import run_command

SCRIPT = """
import sys
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
assert "alone" not in sys.argv or size > 1
model = torch.nn.Linear(4, 4)
dist.broadcast(model.weight.data, 0)
dist.broadcast(model.bias.data, 0)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
while True:
    batch = torch.randn(4, 4)
    dist.broadcast(batch, 0)
    model(batch.chunk(size)[rank]).square().mean().backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
        parameter.grad /= 1 if "sum" in sys.argv else size
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(SCRIPT)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def compare(*arguments):
    ran = run_command("compare", "--device", "cpu", "--json", "-", *arguments)
    return ran, json.loads(ran.stdout)


def test_an_endless_unseeded_script_is_stopped_and_its_fault_is_found(folder):
    ran, document = compare("--steps", 2, "--record", "run.jsonl", "train.py", "sum")
    assert ran.returncode == 1
    assert document["first"] == {"step": 1, "phase": "gradient", "name": "bias"}
    (finding,) = document["findings"]
    assert "2.00 times the reference, which is the world size" in finding["message"]
    assert finding["locations"][0]["source"] == "optimizer.step()"
    assert "[4/4] the run, on 2 ranks of cpu" in ran.stderr
    assert ran.stderr.splitlines()[-1].startswith("rankwise: checked 2 ranks")
    (outcome,) = read_record(folder / "run.jsonl").outcomes
    (gaps,) = [attachment for attachment in outcome.attachments if isinstance(attachment, Gaps)]
    assert [point.name for point in gaps.points if point.gap > point.limit][:2] == ["bias", "weight"]


@pytest.mark.slow
def test_a_saved_reference_serves_later_runs(folder):
    ran, document = compare("--steps", 2, "--save", "saved", "--reference-args", "'sum'", "train.py")
    assert (ran.returncode, document["first"], document["steps"]) == (0, None, 2)
    assert document["not_compared"] == {"all that follows step 2": "the limit of steps"}
    ran, document = compare("-n", 4, "--reference", "saved", "train.py", "sum")
    assert ran.returncode == 1
    assert "4.00 times the reference" in document["findings"][0]["message"]
    assert "[1/1] the run" in ran.stderr


@pytest.mark.slow
def test_a_long_run_tells_how_far_it_is(folder):
    slow = "    if size > 1 and hasattr(model, 'has_stepped'):\n        __import__('time').sleep(6)\n"
    script = SCRIPT.replace(
        "    optimizer.step()\n", slow + "    optimizer.step()\n    model.has_stepped = True\n"
    )
    (folder / "train.py").write_text(script)
    ran, _ = compare("--steps", 1, "train.py")
    assert "[4/4] 1 of at most 1 step" in ran.stderr


@pytest.mark.slow
def test_a_reference_that_fails_is_no_pass(folder):
    (folder / "saved").write_text("an earlier reference")
    ran, document = compare("--save", "saved", "train.py", "alone")
    assert (folder / "saved").read_text() == "an earlier reference"
    assert ran.returncode == 1
    assert [finding["code"] for finding in document["findings"]] == ["rank-failed", "not-compared"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "options", "code"),
    [
        (
            "x = torch.ones(4); work = dist.all_reduce(x, async_op=True); x.add_(1); work.wait()",
            ["--reference-ranks", 2],
            "buffer-race",
        ),
        (
            "from torch.distributed.tensor import DTensor, Replicate, init_device_mesh\n"
            "    DTensor.from_local(torch.full([4], rank), init_device_mesh('cpu', (size,)), [Replicate()])",
            ["--strict", "--reference-ranks", 2],
            "replica-divergence",
        ),
    ],
    ids=["error", "strict"],
)
def test_a_reference_with_a_fault_is_no_pass_though_it_was_recorded(folder, fault, options, code):
    faulty = SCRIPT.replace("model = ", f"if 'fault' in sys.argv:\n    {fault}\nmodel = ")
    (folder / "train.py").write_text(faulty)
    ran, document = compare("--steps", 1, "--reference-args", "fault", *options, "train.py")
    assert ran.returncode == 1, ran.stderr
    assert {finding["code"] for finding in document["findings"]} == {code, "not-compared"}


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit) as ending:
        main(["compare", *arguments, "train.py"])
    assert ending.value.code == 2
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is damaged"),
        (pickle.dumps(print), "is damaged"),
        (msgspec.msgpack.encode({"kind": "other", "format": 1}), "is not from `rankwise compare --save`"),
        (msgspec.msgpack.encode({"kind": "rankwise-reference", "format": 1}), "is damaged"),
        (msgspec.msgpack.encode({"kind": "rankwise-reference", "format": 2}), "has format 2"),
    ],
)
def test_a_file_that_is_no_reference_is_refused(folder, capsys, content, cause):
    (folder / "saved").write_bytes(content)
    assert cause in refusal(capsys, "--reference", "saved")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--reference", "missing"], "cannot read missing"),
        (["--reference", "saved", "--steps", "5"], "was saved with --steps 2"),
        (["--reference", "saved", "--no-dropout"], "was saved without --no-dropout"),
        (["--reference", "saved", "--save", "saved"], "goes with no --save"),
        (["--reference-args", "'open"], "No closing quotation"),
        (["--reference-ranks", "0"], "a world size must be"),
    ],
)
def test_wrong_usage_is_refused_before_anything_runs(folder, capsys, arguments, cause):
    save_reference(
        folder / "saved",
        Reference(
            device="cpu", conditions=RunConditions(steps=2), recordings=[RankRecording(rank=0)], noise=[]
        ),
    )
    assert cause in refusal(capsys, *arguments)
    assert (folder / "saved").exists()
