"""When `rankwise triage` is green, and when it must not be."""

import gzip
import tracemalloc
from pathlib import Path

import pytest

from rankwise.records.record_file import RecordWriter
from rankwise.records.run import Environment, Outcome
from tests.triage.support import junit, python, rankwise, triage_log, write

OOM = "MemoryError: out of memory"


def ledger(tests="t.py::T::test_a", limit=""):
    write(
        "known-failures.toml",
        f'[[failure]]\ntests = ["{tests}"]\nissue = "#1"\nmatch = "out of memory"\n{limit}',
    )


def record(*outcomes, exit_status=1, torch="2.13.0"):
    writer = RecordWriter(Path("run.jsonl"), Environment(torch=torch))
    for outcome in outcomes:
        writer.add(outcome)
    writer.close(exit_status)
    return Path("run.jsonl")


@pytest.mark.parametrize(
    ("source", "code"),
    [
        ("class TestA:\n    def test_known(self): raise TypeError('bad argument')", "new-failure"),
        ("raise MemoryError('out of memory')", "collection-error"),
        ("def test_plain_function(): raise MemoryError('out of memory')", "new-failure"),
        ("", "no-tests"),
        ("import pytest\ndef test_a(): pytest.skip('no device')", "no-tests"),
    ],
    ids=["known test, other error", "collection error", "plain function", "no tests", "all skipped"],
)
def test_holes_that_other_gates_have(source, code):
    write("test_a.py", source)
    write("run.log", python("-m", "pytest", "--junitxml=run.xml", "--rankwise-record=run.jsonl").stdout)
    ledger("test_a.py" if code == "collection-error" else "test_a.py::TestA::test_known")
    for results in ("run.log", "run.xml", "run.jsonl"):
        base = ["--base", results] if code == "collection-error" else []
        said = rankwise("triage", results, *base)
        assert (said.status, code in said.codes) == (1, True), results


def test_a_known_failure_is_green_and_the_same_error_elsewhere_points_to_it():
    ledger()
    said = rankwise("triage", junit("a.xml", {"t.T.test_a": OOM}))
    assert (said.status, said.group["status"], said.group["issues"]) == (0, "known", ["#1"])
    said = rankwise("triage", junit("a.xml", {"t.T.test_a": OOM, "t.T.test_b": OOM, "t.test_c": OOM}))
    assert (said.status, said.statuses) == (1, ["new", "known"])
    assert said["groups"][0]["duplicates"] == [{"issue": "#1", "reason": "the same error in other tests"}]


@pytest.mark.parametrize(
    ("limit", "options", "status"),
    [
        ("flaky = true", [], "flaky"),
        ('devices = ["xpu"]', [], "new"),
        ('devices = ["xpu"]', ["--device", "cuda"], "new"),
        ('devices = ["xpu"]', ["--device", "XPU"], "known"),
        ('torch = ">=2.14"', ["--torch", "2.13.1"], "new"),
        ('torch = ">=2.14"', ["--torch", "2.14.0a0+git1234"], "known"),
        ("expires = 2020-01-01", [], "new"),
        ('expires = "2999-01-01"', [], "known"),
    ],
)
def test_limits_of_an_entry(limit, options, status):
    ledger(limit=limit)
    said = rankwise("triage", junit("a.xml", {"t.T.test_a": OOM}), *options)
    assert (said.statuses, said.status) == ([status], int(status == "new"))


def test_stale_entries_are_warnings():
    ledger('t.py::T::test_a", "t.py::test_gone", "other/test_shard.py::test_b')
    write("other/test_shard.py", "")
    said = rankwise("triage", junit("a.xml", {"t.T.test_a": None}))
    assert (said.status, said.codes) == (0, ["unexpected-pass", "unmatched-known-failure"])


def test_the_base_excuses_only_the_same_failure_of_the_same_test():
    base = junit("base.xml", {"t.test_a": OOM, "t.test_b": OOM, "t.test_c": None})
    now = junit("a.xml", {"t.test_a": OOM, "t.test_b": "TypeError: bad argument", "t.test_c": OOM})
    groups = rankwise("triage", now, "--base", base)["groups"]
    assert [(group["tests"], group["status"]) for group in groups] == [
        (["t.py::test_a"], "on-base"),
        (["t.py::test_b"], "new"),
        (["t.py::test_c"], "new"),
    ]


@pytest.mark.parametrize("now", [{"t.test_a": None}, {"t.test_a": None, "t.test_b": "skip"}])
def test_tests_that_vanished_since_the_base(now):
    arguments = [
        "triage",
        junit("a.xml", now),
        "--base",
        junit("base.xml", {"t.test_a": None, "t.test_b": OOM}),
    ]
    said = rankwise(*arguments)
    assert (said.status, said.codes, said["findings"][0]["details"]) == (
        1,
        ["vanished-tests"],
        "t.py::test_b",
    )
    assert rankwise(*arguments, "--allow-vanished").status == 0


def test_logs_that_name_no_tests_are_compared_by_number():
    base = write("base.log", "=== 5 passed in 1.0s ===")
    assert triage_log("=== 4 passed in 1.0s ===", "--base", base).codes == ["vanished-tests"]
    assert triage_log("=== 5 passed in 1.0s ===", "--base", base).status == 0


def test_a_pass_in_another_file_is_flaky_only_between_repeats():
    files = junit("cuda.xml", {"t.test_a": OOM}), junit("cpu.xml", {"t.test_a": None})
    assert rankwise("triage", *files).statuses == ["new"]
    assert rankwise("triage", *files, "--repeats").statuses == ["flaky"]


def test_retries_in_records_and_junit():
    failed = Outcome(test="t.py::test_a", status="failed", message=OOM)
    passed = Outcome(test="t.py::test_a", status="passed", attempt=1)
    assert rankwise("triage", record(failed, passed, exit_status=0)).statuses == ["flaky"]
    xml = '<testsuite><testcase name="a"><flakyFailure message="KeyError: 1"/></testcase></testsuite>'
    assert rankwise("triage", write("a.xml", xml)).statuses == ["flaky"]


@pytest.mark.parametrize(
    "text",
    [
        "=== test session starts ===\ncollected 9 items\n\nt.py ...",
        "t.py ....   [ 40%]\n",
        "t.py::test_a PASSED [ 40%]\n",
        "=== 2 failed, 7 passed in 1.0s ===",
        "!!! KeyboardInterrupt !!!\n=== 7 passed in 1.0s ===",
        "Ran 3 tests in 0.1s\n\nFAILED (errors=1)",
        '<testsuite failures="1"><testcase name="a"/></testsuite>',
    ],
)
def test_a_run_that_is_not_whole_is_not_green(text):
    said = triage_log(text)
    assert (said.status, said.codes) == (1, ["incomplete-run"])


def test_a_record_cut_anywhere_opens_and_is_not_green():
    whole = record(
        *(Outcome(test=f"t.py::test_{n}", status="passed") for n in "ab"), exit_status=0
    ).read_bytes()
    assert rankwise("triage", "run.jsonl").status == 0
    for length in range(whole.index(b"\n"), len(whole) - 1, 23):
        Path("cut.jsonl").write_bytes(whole[:length])
        said = rankwise("triage", "cut.jsonl")
        assert (said.status, "incomplete-run" in said.codes) == (1, True)


BOMB = (
    '<?xml version="1.0"?><!DOCTYPE x [<!ENTITY a "aaaa"><!ENTITY b "&a;&a;&a;">]><testsuite>&b;</testsuite>'
)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "no test results and no error"),
        (b"Dear reader,\nall is well.\n", "no test results and no error"),
        (bytes(range(256)) * 10, "no test results and no error"),
        (b'{"format": 1, "groups": []}', "no test results and no error"),
        (gzip.compress(b"=== 1 passed in 1.0s ===\n" * 1000)[:-20], "cannot read"),
        (b'<?xml version="1.0"?><coverage/>', "is not JUnit XML"),
        (b'<testsuite><testcase name="a"/>', "not well-formed"),
        (BOMB.encode(), "declares XML entities"),
        (b"<testsuite>" * 200, "nested more deeply"),
        (b'{"type":"run","format":99}\n', "upgrade Rankwise"),
    ],
    ids=range(10),
)
def test_a_file_that_is_not_understood_is_refused(data, words):
    Path("input").write_bytes(data)
    said = rankwise("triage", junit("fine.xml", {"t.test_a": None}), "input")
    assert (said.status, said.words.count("\n")) == (2, 1)
    assert words in said.words


def peak_memory(*arguments):
    tracemalloc.start()
    try:
        return rankwise(*arguments), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_long_lines_and_long_output_are_not_held_in_memory():
    size = 40 * 2**20
    Path("a.log").write_text(f"{'x' * size}\nFAILED t.py::test_a - KeyError: {'y' * size}\n")
    case = (
        f'<testcase name="a"><failure message="KeyError: 1"/><system-out>{"x" * size}</system-out></testcase>'
    )
    Path("a.xml").write_text(f"<testsuite>{case}</testsuite>")
    for name in ("a.log", "a.xml"):
        said, peak = peak_memory("triage", name)
        assert said.group["cause"].startswith("KeyError")
        assert peak < size / 2


def test_an_endless_tag_is_refused():
    Path("a.xml").write_text(f'<testsuite name="{"x" * 40 * 2**20}"/>')
    assert "tag longer than" in rankwise("triage", "a.xml").words


KNOWN_CASE = f'<testcase classname="t.T" name="test_a"><failure message="{OOM}"/></testcase>'


@pytest.mark.parametrize(
    ("failures", "rest", "status"),
    [
        (1, "", 0),
        (2, "", 1),
        (1, '<testcase time="0.000"/>', 1),
        (1, '<testcase name="b" status="fail"/>', 1),
        (1, '<error message="set-up broke"/>', 1),
        (1, '<testcase name="b"><flakyFailure/></testcase><testcase name="b"><failure/></testcase>', 1),
        (1, '<testcase name="b"><failure/><testcase name="c"/></testcase>', 2),
    ],
    ids=["known", "only counted", "interrupted", "status", "of the suite", "failed again", "nested"],
)
def test_no_failure_in_junit_hides_behind_a_known_one(failures, rest, status):
    ledger()
    path = write("a.xml", f'<testsuite failures="{failures}">{KNOWN_CASE}{rest}</testsuite>')
    assert rankwise("triage", path).status == status
