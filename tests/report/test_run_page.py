"""The run's page in a real browser, and its Markdown in a real parser."""

from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from rankwise.records.finding import Finding, Location
from rankwise.records.record_file import RecordWriter
from rankwise.records.run import Environment, MemoryCurve, Outcome, RankOutcome, Timeline, TimelineCall
from rankwise.report.run_charts import lay_out_timeline
from rankwise.report.run_page import MAX_ROWS
from tests.browser import open_page
from tests.triage.support import junit, rankwise

HOSTILE = (
    "</pre></title></svg><script>alert(1)</script><img src=x onerror=alert(1)>\"' `` [a](javascript:alert(1))"
    " \x1b]0;title\x07\u202e\n```\n::error::forged\n# heading <b>{{ 7 * 7 }}</b>"
)
RANKS = (RankOutcome(0, "failed"), RankOutcome(1, "failed"))


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def record(*outcomes, environment=None):
    writer = RecordWriter(Path("run.jsonl"), environment or Environment(torch="2.13.0"))
    for outcome in outcomes:
        writer.add(outcome)
    writer.close(1)
    return "run.jsonl"


def deadlock(text="dist.recv(weights, peer)"):
    places = [Location("train.py", 13, rank, source=text, note=text) for rank in (0, 1)]
    calls = [TimelineCall(rank=rank, op="all_reduce", start=0.1 + rank / 100, end=0.2) for rank in (0, 1)]
    calls += [
        TimelineCall(
            rank=at.rank, op=text, group=text, start=0.3, location=at, at_fault=True, waits_for=(1 - at.rank,)
        )
        for at in places
    ]
    finding = Finding(
        code="deadlock", message=text, hint=text, details=text, ranks=(0, 1), locations=tuple(places)
    )
    curve = MemoryCurve(
        rank=0, device=text, points=((0, 0, 0), (1, 4096, 4096)), peak_bytes=4096, budget_bytes=1024
    )
    return {
        "status": "failed",
        "ranks": RANKS,
        "findings": (finding,),
        "attachments": (Timeline(tuple(calls)), curve),
    }


def test_clicking_from_a_cause_to_a_test_and_its_charts():
    run = record(
        Outcome(test="t.py::test_plain", status="failed", message="KeyError: 'shard'"),
        Outcome(test="t.py::test_ring[cpu]", device="cpu", status="passed"),
        Outcome(test="t.py::test_ring[virtual]", device="virtual", status="xfailed", message="later"),
        Outcome(test="t.py::test_exchange", device="virtual", output="[rank 0] step 1", **deadlock()),
        Outcome(test="t.py::test_sum", device="cpu", status="passed"),
    )
    assert rankwise("report", run).status == 1
    with open_page(Path("rankwise-report.html")) as page:
        assert page.inner_text("h1") == "2 new causes of failure"
        ring = page.locator("#tests tr", has_text="test_ring")
        assert ring.locator("td").all_inner_texts() == ["t.py::test_ring", "passed", "xfailed", ""]

        plain = page.locator(".test", has_text="test_plain")
        assert not plain.locator("pre").is_visible()
        group = page.locator(".group", has_text="KeyError")
        group.locator("summary").click()
        group.get_by_role("link", name="test_plain").click()
        assert plain.locator("pre").is_visible()

        exchange = page.locator(".test", has_text="test_exchange")
        exchange.locator("summary").first.click()
        page.locator("#tests tr", has_text="test_exchange").get_by_role("link").click()
        assert exchange.locator(".lines tr").count() == 2
        assert exchange.locator(".call.fault.open").count() == exchange.locator(".wait").count() == 2
        assert exchange.locator(".memory .allocated").bounding_box()["height"] > 50
        assert exchange.locator("figcaption .error").inner_text() == "peak 4.0 KiB"
        exchange.get_by_text("Output").click()
        assert exchange.get_by_text("[rank 0] step 1").is_visible()

        page.select_option("#status", "passed")
        assert page.locator("#tests tbody tr:visible").count() == 2
        page.fill("#search", "SUM")
        assert page.locator("#tests tbody tr:visible code").all_inner_texts() == ["t.py::test_sum"]
        page.fill("#search", "nothing")
        assert page.is_visible("#nothing")


def test_a_closed_cause_shows_its_line_and_the_rank_that_called_alone():
    places = (
        Location("/work/train.py", 21, 0, source="dist.barrier()", note="waits for rank 1"),
        Location("/work/train.py", 9, 1, source="dist.all_reduce(x)", note="its last call: all_reduce"),
    )
    finding = Finding(code="missing-rank", message="no peer came", ranks=(0, 1), locations=places)
    rankwise("report", record(Outcome(test="t.py::test_a", status="failed", findings=(finding,))))
    summary = Path("rankwise-report.html").read_text().partition("<summary>")[2].partition("</summary>")[0]
    assert all(words in summary for words in ("train.py:21", "dist.barrier()", "· rank 0"))


def hostile_record():
    return record(
        Outcome(
            test=f"t.py::test_a[{HOSTILE}]",
            subtest=HOSTILE,
            device=HOSTILE,
            output=HOSTILE,
            **deadlock(HOSTILE),
        ),
        Outcome(test=f"t.py::test_b[{HOSTILE}]", status="failed", message=HOSTILE, traceback=HOSTILE),
        Outcome(test=f"{HOSTILE}.py".replace(":", ""), status="error", message=HOSTILE),
        environment=Environment(torch=HOSTILE, python=HOSTILE, platform=HOSTILE, command=(HOSTILE,)),
    )


def test_hostile_text_stays_text_in_the_page():
    rankwise("report", hostile_record(), "--html", "page.html")
    with open_page(Path("page.html"), dark=True) as page:
        assert (page.locator("script").count(), page.locator("img, b").count()) == (1, 0)
        assert "<script>alert(1)</script>" in page.inner_text("main")
        assert not {"\x1b", "\u202e"} & set(page.content())


def test_hostile_text_stays_text_in_markdown_and_the_terminal():
    said = rankwise("triage", hostile_record(), "--markdown", "summary.md", "--issues", "drafts")
    assert not {"\x1b", "\x07", "\u202e"} & set(said.words)
    assert not any(line.lstrip().startswith("::") for line in said.words.splitlines())
    documents = [Path("summary.md"), *Path("drafts").iterdir()]
    assert len(documents) == 4
    for document in documents:
        blocks = MarkdownIt().parse(document.read_text())
        tokens = [token for block in blocks for token in (block, *(block.children or ()))]
        assert not [token for token in tokens if token.type in ("html_block", "html_inline", "link_open")]
        assert not [token for token in tokens if token.type == "text" and "alert" in token.content]


def test_a_large_run_shows_its_failures_first_and_says_what_is_left_out():
    run = junit(
        "a.xml", {**{f"t.test_{number}": None for number in range(MAX_ROWS)}, "t.test_z": "KeyError: 1"}
    )
    rankwise("report", run, "--html", "page.html", "--markdown", "summary.md")
    page = Path("page.html").read_text()
    assert "<td><code>t.py::test_z</code>" in page
    assert "Not shown: 1 of the tests" in page
    assert f"1 failed, {MAX_ROWS:,} passed" in Path("summary.md").read_text()


def test_the_timeline_keeps_the_fault_in_view_and_lines_up_a_collective():
    calls = [
        TimelineCall(rank=rank, op=f"op{step}", start=step + rank / 10, end=step + 0.5, at_fault=step == 20)
        for step in range(50)
        for rank in (0, 1)
    ]
    first, second = [box for box in lay_out_timeline(Timeline(tuple(calls))).boxes if "fault" in box.kind]
    assert (first.op, first.x) == ("op20", second.x)
