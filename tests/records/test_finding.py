import json
import runpy
from pathlib import Path

import pytest

from rankwise.records.codes import code_names
from rankwise.records.finding import Finding, Location, name_ranks
from rankwise.report.json_output import write_json
from tests.support import run_command

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(
    ("ranks", "text"), [([1], "rank 1"), ([1, 0], "ranks 0, 1"), ([0, 1, 2, 3, 7], "ranks 0-3, 7")]
)
def test_ranks_are_named_briefly(ranks, text):
    assert name_ranks(ranks) == text


def test_ranks_that_did_the_same_share_a_row():
    same = [Location("a.py", 4, rank, source="send(x)", note="float32") for rank in (0, 1, 2)]
    other = Location("a.py", 12, 3, source="recv(y)", note="int32")
    finding = Finding(code="dtype-mismatch", message="they differ", hint="cast it", locations=(*same, other))
    assert str(finding).splitlines() == [
        "error[dtype-mismatch]: they differ",
        "  ranks 0-2  a.py:4   send(x)  float32",
        "  rank 3     a.py:12  recv(y)  int32",
        "  hint: cast it",
    ]


def test_explain_lists_every_code_and_explains_one():
    listed = {line.split()[0] for line in run_command("explain").stdout.splitlines()}
    assert listed == code_names()
    assert "What to do" in run_command("explain", "Rank_Crashed").stdout


def test_the_docs_page_is_current():
    assert (DOCS / "findings.md").read_text() == runpy.run_path(str(DOCS / "findings.py"))["page"](), (
        "make docs"
    )


def test_json_on_standard_output_is_ascii(capsys):
    write_json("-", [Finding(code="timeout", message="café 🏖")])
    printed = capsys.readouterr().out
    assert printed.isascii()
    assert json.loads(printed)["findings"][0]["message"] == "café 🏖"
