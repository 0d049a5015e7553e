"""The ledger's format, its names, and the commands that edit it."""

import itertools
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwise.records.node_ids import without_device
from rankwise.triage.causes import cause_from
from rankwise.triage.ledger.entry import Entry
from rankwise.triage.ledger.file import read_ledger
from rankwise.triage.names import Pattern, PatternIndex
from rankwise.triage.upkeep.listing import match_for
from tests.triage.support import junit, rankwise, write

LEDGER = Path("known-failures.toml")
OOM = "MemoryError: cannot allocate 12 GiB (pool 0x7f00)"


def entries():
    return [(entry.tests, entry.match) for entry in read_ledger(LEDGER).entries]


@pytest.mark.parametrize(
    ("pattern", "test", "matches"),
    [
        ("tests/test_a.py::test_x", "tests/test_a.py::test_x[2-cuda]", True),
        ("tests/test_a.py::test_x", "tests/test_a.py::test_xy", False),
        ("tests/test_a.py::test_x", "other/test_a.py::test_x", False),
        ("tests/test_a.py::test_x*", "test_a.py::test_xy", True),
        ("tests/test_a.py::T::test_x", "T::test_x", True),
        ("tests/test_a.py::T::test_x*", "T::test_xy", True),
        ("tests/test_a.py::*", "T::test_x", False),
        ("tests/test_a.py::*", "tests/test_b.py::test_x", False),
        ("tests/test_a.py", "tests/test_a.py::T::test_x", True),
        ("test_a.py", "tests/my_test_a.py::test_x", False),
        ("./tests/fsdp/", "tests/fsdp/test_a.py::test_x", True),
        ("tests/*/test_a.py::test_x", "tests/fsdp/test_a.py::test_x", True),
        ("T::test_*", "a.py::T::test_x", True),
        ("test_x[a-z]", "a.py::test_x[a-z]", True),
        ("test_x[a-z]", "a.py::test_xb", False),
        ("test_x[*cuda*]", "a.py::test_x[2-cuda-a/b]", True),
        ("test_x[*a/b*]", "a.py::test_x[2-cuda-a/b]", True),
        ("test_x[*/model/*]", "a.py::test_x[a/model/b]", True),
        ("*a*" * 30 + "b", "a.py::" + "a" * 200, False),
    ],
)
def test_patterns(pattern, test, matches):
    assert Pattern(pattern).matches(test) is matches
    assert bool(PatternIndex([(Pattern(pattern), 0)]).matching(test)) is matches


@pytest.mark.parametrize(
    ("parameters", "left"),
    [("[cpu]", ""), ("[cpu-2ranks]", "[2ranks]"), ("[-1-cpu-1rank]", "[-1-1rank]"), ("[cpu-x]", "[cpu-x]")],
)
def test_an_id_without_its_device(parameters, left):
    assert without_device(f"t.py::a{parameters}", "cpu") == f"t.py::a{left}"


@pytest.mark.parametrize(
    ("match", "matches"),
    [
        ("12 GiB (pool", True),
        (r"\d+ GiB", True),
        ("GiB (pool 0x7f00)", True),
        ("KeyError|", False),
        ("gib", False),
    ],
)
def test_match_is_plain_text_or_a_regular_expression(match, matches):
    assert bool(Entry(issue="#1", match=match).matches(cause_from(OOM))) is matches


@given(st.text(st.characters(categories=["L", "N", "P", "S", "Zs"]), min_size=1).filter(str.strip))
def test_the_match_made_for_an_error_matches_it(message):
    cause = cause_from(f"ValueError: {message}")
    assert Entry(issue="#1", match=match_for(cause)).matches(cause)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[[failure]]\ntests = ["a"]\nissue = "#1"', ":1: Object missing required field `match`"),
        ('[[failure]]\ntests = ["a"]\nissue = " "\nmatch = "x"', "`issue` is empty"),
        ('[[failure]]\ntests = ["a"]\nissue = "#1"\nmatch = ""', "`match` is empty"),
        ('[[failure]]\nissue = "#1"\nmatch = "x"', "`tests` is missing"),
        (
            '\n\n[[failure]]\ntests = ["a"]\nissue = "#1"\nmatch = "x"\ndevice = "cpu"',
            "did you mean 'devices'",
        ),
        ('[[failure]]\ntests = ["a"]\nissue = "#1"\nmatch = "x"\ntorch = "new"', "write it like '>=2.13'"),
        ('[[failure]]\ntests = ["a"]\nissue = "#1"\nmatch = "x"\nexpires = "01/02/2027"', "expires"),
        ("[[failures]]", "did you mean 'failure'"),
        ("[failure]", "double brackets"),
        ("[[failure", "not valid TOML"),
        ("a = " + "[" * 5000, "known-failures.toml"),
    ],
    ids=range(11),
)
def test_mistakes_get_one_line(text, words):
    LEDGER.write_text(text)
    said = rankwise("known", "list")
    assert (said.status, said.words.count("\n")) == (2, 1)
    assert words in said.words


def test_add_lists_each_error_once_and_keeps_the_file_as_it_was():
    before = b'\xef\xbb\xbf# Ours.\r\n[[Failure]]\r\nTests = "old"  # why\r\nissue = 7\r\nmatch = "x"\r\n'
    LEDGER.write_bytes(before)
    run = junit("a.xml", {"t.test_a": OOM, "t.test_b": OOM.replace("12", "3"), "t.test_c": "assert 1 == 2"})
    assert rankwise("known", "add", run).status == 2
    assert rankwise("known", "add", run, "--issue", "#2", "--dry-run").status == 0
    assert LEDGER.read_bytes() == before
    for _ in range(2):
        assert rankwise("known", "add", run, "--issue", "#2").status == 0
    assert entries()[1:] == [
        (("t.py::test_a", "t.py::test_b"), r"MemoryError: cannot allocate .+ \(pool .+\)"),
        (("t.py::test_c",), "assert 1 == 2"),
    ]
    assert LEDGER.read_bytes().startswith(before)
    assert b"\n" not in LEDGER.read_bytes().replace(b"\r\n", b"")
    assert rankwise("triage", run).status == 0


@pytest.mark.parametrize(
    ("error", "same", "other"),
    [
        ("assert 1 == 2", "AssertionError: assert 1 == 2", "assert 1 == 25"),
        ("assert 0.513 < 0.1", "assert 0.498 < 0.1", "assert 0.513 > 0.9"),
        ("KeyError: 3", "KeyError: 3", "KeyError: 'shard'"),
        (
            "RuntimeError: error code 700 at 0x1f",
            "RuntimeError: error code 700 at 0x2e",
            "RuntimeError: error code 2 at 0x1f",
        ),
        (
            "OSError: no /home/a/repo/vocab.txt",
            "OSError: no /builds/7/vocab.txt",
            "OSError: no /home/a/repo/model.pt",
        ),
        (
            "assert '/tmp/pytest-1/a' == 'b'",
            "assert '/tmp/pytest-2/a' == 'b'",
            "assert '/tmp/pytest-1/a' == 'c'",
        ),
        (
            "ValueError: 1 2 3 4 5 too long",
            "ValueError: 5 4 3 2 1 too long",
            "ValueError: 1 2 3 4 5 unsorted",
        ),
    ],
)
def test_the_match_made_for_an_error_is_stable_and_specific(error, same, other):
    entry = Entry(issue="#1", match=match_for(cause_from(error)))
    assert [entry.matches(cause_from(text)) for text in (error, same, other)] == [True, True, False]


def test_an_error_that_says_little_is_known_by_its_line():
    def run(source, line):
        text = f"&gt;   {source}\nE   assert False\n\nt.py:{line}: AssertionError"
        case = f'<testcase classname="t" name="test_a"><failure>{text}</failure></testcase>'
        return write("a.xml", f"<testsuite>{case}</testsuite>")

    rankwise("known", "add", run("assert x.is_pinned()", 4), "--issue", "#1")
    assert rankwise("triage", run("assert x.is_pinned()", 9)).statuses == ["known"]
    assert rankwise("triage", run("assert x.is_shared()", 4)).statuses == ["new"]


def test_each_failure_is_tried_against_few_entries_of_a_long_ledger(monkeypatch):
    words = ["".join(letters) for letters in itertools.product("abcdefgh", repeat=3)]
    entry = '[[failure]]\ntests = ["t.py::*old_{0}*"]\nissue = "#1"\nmatch = "no {0}.+here"\n'
    write(LEDGER, "".join(map(entry.format, words)))
    tries = []
    for owner in (Entry, Pattern):
        monkeypatch.setattr(owner, "matches", counted(owner.matches, tries))
    said = rankwise(
        "triage", junit("a.xml", {f"t.test_{word}": f"KeyError: no {word} is here" for word in words})
    )
    assert all(group["duplicates"] for group in said["groups"])
    assert len(tries) < 10 * len(words)


def counted(method, calls):
    return lambda *arguments: calls.append(None) or method(*arguments)


def test_add_takes_filters_and_limits_and_leaves_out_what_has_no_cause():
    wrapper = "RuntimeError: Process 0 exited with error code 10"
    run = junit("a.xml", {"t.test_a": OOM, "t.test_b": OOM, "t.test_c": wrapper})
    options = ["--issue", '#2 "x"', "--device", "xpu", "--torch", ">=2", "--flaky", "--expires", "2999-01-01"]
    said = rankwise("known", "add", run, "--test", "test_b", "--test", "test_c", *options)
    assert "left out t.py::test_c" in said.words
    (entry,) = read_ledger(LEDGER).entries
    assert (entry.tests, entry.issue, entry.devices, entry.flaky) == (
        ("t.py::test_b",),
        '#2 "x"',
        ("xpu",),
        True,
    )
    assert (entry.torch, str(entry.expires)) == (">=2", "2999-01-01")


KEPT = """\
# The header.

[[failure]]  # Partly fixed.
tests = [
    "t.py::test_fails",  # Still.
{fixed}]
issue = "#1"
match = "allocate"

{whole}# About the flaky one.
[[failure]]
tests = ["t.py::test_flaky"]
issue = "#3"
match = "allocate"
flaky = true

[[failure]]
tests = ["t.py::test_skipped", "t.py::test_some*"]
issue = "#4"
match = "allocate"

[[failure]]
tests = ["t.py::test_fixed"]
issue = "#5"
match = "allocate"
devices = ["cpu", "xpu"]
"""


def test_prune_drops_only_what_is_fixed_or_gone_and_keeps_comments():
    whole = '[[failure]]\ntests = ["t.py::test_gone"]\nissue = "#2"\nmatch = "x"\n\n'
    LEDGER.write_text(KEPT.format(fixed='    "t.py::test_fixed",\n', whole=whole))
    passing = dict.fromkeys(["t.test_fixed", "t.test_flaky", "t.test_some_a"])
    run = junit("a.xml", {"t.test_fails": OOM, "t.test_skipped": "skip", "t.test_some_b": OOM, **passing})
    assert "kept 1 name" in rankwise("known", "prune", run, "--dry-run").words
    said = rankwise("known", "prune", run, "--device", "cpu", "--unmatched")
    assert [one["reason"] for one in said["dropped"]] == ["passes", "matches no test"]
    assert LEDGER.read_text() == KEPT.format(fixed="", whole="")


def test_prune_trusts_no_log_that_leaves_tests_unnamed():
    write(LEDGER, '[[failure]]\ntests = ["t.py::test_a"]\nissue = "#1"\nmatch = "x"\nexpires = 2020-01-01')
    assert (
        rankwise("known", "prune", write("a.log", "=== 3 passed in 1.0s ==="), "--unmatched")["dropped"] == []
    )
    assert rankwise("known", "prune", "--expired").status == 0
    assert entries() == []


def test_import_cases_takes_the_error_from_the_issue():
    issue = write(
        "issue.md",
        """
        ### Describe the bug
        Cases:
        op_ut,test.xpu.test_ops.TestOps,test_add_xpu
        ~~op_ut,test.xpu.test_ops.TestOps,test_fixed_xpu~~
        unknown, test_plain, test_function

        Hello, world
        RuntimeError: no kernel for 3 inputs
        """,
    )
    assert rankwise("known", "import", issue, "--issue", "#1").status == 0
    tests = ("test/xpu/test_ops.py::TestOps::test_add_xpu", "test_plain.py::test_function")
    assert entries() == [(tests, "RuntimeError: no kernel for .+ inputs")]


def test_a_drafted_issue_imports_as_a_known_failure():
    run = junit("a.xml", {"t.T.test_a[x y]": OOM})
    rankwise("triage", run, "--issues", "drafts")
    (draft,) = Path("drafts").iterdir()
    assert "pytest 't.py::T::test_a[x y]'" in draft.read_text()
    assert rankwise("known", "import", draft, "--issue", "#1").status == 0
    assert rankwise("triage", run).statuses == ["known"]


def test_import_skip_list_is_never_run_and_needs_a_cause():
    source = (
        'open("ran", "w")\nskip_dict = {"t.py": ("test_a", "test_b"), "../u.py": ("test_c"), "v.py": None}'
    )
    skips = write("skip_list.py", source)
    assert "give --run" in rankwise("known", "import", skips, "--issue", "#1").words
    run = junit(
        "a.xml", {"t.T.test_a_xpu": OOM, "t.T.test_b_xpu": None, "u.test_c": "KeyError: 'k'", "v.test_d": OOM}
    )
    said = rankwise("known", "import", skips, "--issue", "#1", "--run", run)
    assert "left out t.py::*test_b*" in said.words
    assert [tests for tests, _ in entries()] == [("t.py::T::test_a_xpu",), ("u.py::test_c",)]
    assert not Path("ran").exists()
    write(skips, 'skip_dict = {"t.py": names()}')
    assert "skip_list.py:1: a skip list is read, not run" in rankwise("known", "import", skips).words


def test_import_disabled_tests():
    disabled = {
        "test_a (__main__.T)": ["1", "https://example.com/1", ["xpu"]],
        "test_b (m.T)": [2, "", ["linux"]],
    }
    assert (
        rankwise("known", "import", write("d.json", json.dumps(disabled)), "--match", "allocate").status == 0
    )
    assert [
        (entry.tests, entry.issue, entry.devices, entry.flaky) for entry in read_ledger(LEDGER).entries
    ] == [
        (("T::test_a",), "https://example.com/1", ("xpu",), True),
        (("m.py::T::test_b",), "2", (), True),
    ]
