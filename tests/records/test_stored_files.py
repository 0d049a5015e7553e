"""Files that users stored with an earlier release must open whole.

Release 0.1.0 wrote those in `stored/`, with `pytest --rankwise-record` and `rankwise known add`. Only the
paths and the platform were changed. Never write them anew.
"""

import datetime
import json
from pathlib import Path

import msgspec

from rankwise.records.record_file import read_record
from rankwise.triage.ledger.file import read_ledger
from tests.support import run_command

RECORD = Path(__file__).parent / "stored/run-1.jsonl"
LEDGER = Path(__file__).parent / "stored/known-failures-1.toml"


def assert_kept(stored, opened, where):
    """Every stored value is still there. Later releases may add fields."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_kept(value, opened[key], f"{where}.{key}")
    elif isinstance(stored, list):
        assert len(opened) == len(stored), where
        for index, value in enumerate(stored):
            assert_kept(value, opened[index], f"{where}[{index}]")
    else:
        assert opened == stored, where


def test_no_field_of_a_record_is_lost():
    start, *outcomes, end = map(json.loads, RECORD.read_bytes().splitlines())
    run = read_record(RECORD)
    assert len(outcomes) == 10
    assert_kept(start["environment"], msgspec.to_builtins(run.environment), "environment")
    assert_kept(outcomes, msgspec.to_builtins(run.outcomes), "outcomes")
    assert run.exit_status == end["exit_status"] == 1


def test_no_key_of_a_ledger_is_lost():
    shapes, key = read_ledger(LEDGER).entries
    assert shapes.tests == ("tests/test_model.py::test_shapes",)
    assert shapes.issue == "https://example.com/issues/1"
    assert shapes.match.startswith(r"error\[shape-mismatch\]: the ranks give all_reduce different shapes")
    assert (shapes.devices, shapes.torch, shapes.flaky) == (("cpu",), ">=2.11", False)
    assert shapes.expires == datetime.date(2099, 12, 31)
    assert (key.tests, key.match, key.flaky) == (
        ("tests/test_model.py::test_key",),
        "KeyError: 'shard'",
        True,
    )


def test_triage_gives_the_groups_that_it_gave_then(tmp_path):
    written = tmp_path / "triage.json"
    arguments = ["triage", RECORD, "--ledger", LEDGER, "--json", written]
    assert run_command(*arguments).returncode == 1
    groups = json.loads(written.read_text())["groups"]
    assert {test: group["status"] for group in groups for test in group["tests"]} == {
        "tests/test_broken.py": "new",
        "tests/test_model.py::test_budget": "new",
        "tests/test_model.py::test_sizes (size=2)": "new",
        "tests/test_model.py::test_shapes": "known",
        "tests/test_model.py::test_key": "flaky",
    }


def test_the_report_draws_the_record(tmp_path):
    page = tmp_path / "report.html"
    assert run_command("report", RECORD, "--html", page).returncode == 1
    assert "dist.all_reduce(torch.ones(3 + world.rank))" in page.read_text()
    assert "the budget on cpu is 1.0 MiB" in page.read_text()
