import codecs
import io

import pytest

from rankwise.records.finding import Finding, Location
from rankwise.records.record_file import parse_record, read_record, write_record
from rankwise.records.run import Environment, MemoryCurve, Outcome, RankOutcome, Run, Timeline, TimelineCall
from rankwise.support.errors import UsageError

# Users keep records, so this text must open in every later version. Never change it.
FORMAT_1 = b"""\
{"type":"run","format":1,"environment":{"rankwise":"0.1.0","torch":"2.13.0","command":["pytest"]}}
{"type":"outcome","test":"t.py::a","status":"failed","device":"cpu","ranks":[{"rank":1,"status":"crashed"}],\
"findings":[{"code":"deadlock","message":"m","ranks":[1],"locations":[{"path":"t.py","line":3,"rank":1}]}],\
"attachments":[{"type":"timeline","calls":[{"rank":1,"op":"recv","start":0.5}]},\
{"type":"memory","device":"cpu","points":[[0.0,1,2]],"peak_bytes":1}]}
{"type":"end","exit_status":1}
"""

FINDING = Finding(code="deadlock", message="m", ranks=(1,), locations=(Location("t.py", 3, 1),))
TIMELINE = Timeline((TimelineCall(rank=1, op="recv", start=0.5),))
CURVE = MemoryCurve(device="cpu", points=((0.0, 1, 2),), peak_bytes=1)
OUTCOME = Outcome(
    test="t.py::a",
    status="failed",
    device="cpu",
    ranks=(RankOutcome(1, "crashed"),),
    findings=(FINDING,),
    attachments=(TIMELINE, CURVE),
)
RUN = Run(
    environment=Environment(rankwise="0.1.0", torch="2.13.0", command=("pytest",)),
    outcomes=[OUTCOME],
    exit_status=1,
)


def parse(data):
    return parse_record(io.BytesIO(data), "record")


@pytest.mark.parametrize("data", [FORMAT_1, codecs.BOM_UTF8 + FORMAT_1.replace(b"\n", b"\r\n\r\n")])
def test_format_1_opens_whole(data):
    assert parse(data) == RUN


def test_a_record_cut_anywhere_after_its_first_line_opens_as_unfinished():
    for length in range(FORMAT_1.index(b"\n"), len(FORMAT_1) - 1):
        assert parse(FORMAT_1[:length]).exit_status is None


def test_text_that_is_not_unicode_survives_spelled_out(tmp_path):
    run = Run(environment=Environment(), outcomes=[Outcome(test="caf\udce9.py", status="passed")])
    write_record(tmp_path / "record", run)
    assert read_record(tmp_path / "record").outcomes[0].test == "caf\\udce9.py"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not a run record"),
        (b'{"format": 1, "findings": []}', "not a run record"),
        (FORMAT_1.replace(b'"format":1', b'"format":99'), "upgrade Rankwise"),
        (FORMAT_1.replace(b'"failed"', b"?"), "record:2: damaged"),
    ],
    ids=range(4),
)
def test_other_files_are_refused(data, cause):
    with pytest.raises(UsageError, match=cause):
        parse(data)
