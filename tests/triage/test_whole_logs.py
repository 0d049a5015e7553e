"""A log is green only if all of it is accounted for, however it was collected."""

import gzip
import json
import zipfile
from itertools import zip_longest
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankwise.triage.readers.logs import plain_lines
from rankwise.triage.readers.logs.reading import read_log
from rankwise.triage.results import Results
from tests.triage.support import junit, rankwise, triage_log, write
from tests.triage.test_logs import EXIT, FRAGMENTS, WRAPPER, know, prefixed, report, summary, traceback

START = "=== test session starts ===\ncollected 2 items\n\n"
GREEN = f"{START}t.py ..   [100%]\n\n=== 2 passed in 0.01s ===\n"
RED = f"""{START}t.py .F   [100%]

=== FAILURES ===
___ test_a ___

    def test_a():
>       load()
E       KeyError: 'shard'

t.py:2: KeyError
=== short test summary info ===
FAILED t.py::test_a - KeyError: 'shard'
=== 1 failed, 1 passed in 0.02s ===
"""
TRAINING = "".join(f"step {step} loss 0.5\n" for step in range(500))


def is_the_one_failure(said):
    assert (said.status, said.codes) == (1, ["new-failure"]), said.words
    group = said.group
    return (group["cause"], group["tests"], group["location"]["line"]) == (
        "KeyError: 'shard'",
        ["t.py::test_a"],
        2,
    )


@pytest.mark.parametrize(
    "prefix",
    [
        "{:2}: ",
        "[pod/train-{}/pytorch] ",
        "trainer-{:<3}| ",
        "node{}.example: ",
        "<<job {}>>\t",
        "10:00:01 w{} > ",
    ],
)
@pytest.mark.parametrize("is_mixed", [False, True])
def test_any_prefix_that_repeats(prefix, is_mixed):
    logs = [prefixed(prefix.format(task), RED if task == 3 else GREEN) for task in range(16)]
    if is_mixed:
        turns = zip_longest(*(log.splitlines(keepends=True) for log in logs), fillvalue="")
        logs = ["".join(turn) for turn in turns]
    said = triage_log(GREEN + "".join(logs))
    assert is_the_one_failure(said)
    assert said["counts"] == {"passed": 33, "failed": 1}
    assert triage_log(prefixed(prefix.format(1), GREEN)).status == 0


def test_a_prefix_that_counts_the_lines():
    assert is_the_one_failure(
        triage_log("".join(f"L{n}| {line}\n" for n, line in enumerate(RED.splitlines())))
    )


def test_a_prefixed_traceback_after_passing_tests():
    said = triage_log(GREEN + prefixed("export-1  | ", traceback("KeyError: 'x'")))
    assert (said.status, said.group["cause"], said.group["location"]["line"]) == (1, "KeyError: 'x'", 7)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16"])
def test_what_powershell_appends(encoding):
    Path("job.log").write_bytes(GREEN.encode() + RED.replace("\n", "\r\n").encode(encoding))
    assert is_the_one_failure(rankwise("triage", "job.log"))


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (GREEN.encode("utf-16") + RED.encode(), "goes on in another encoding"),
        (GREEN.encode() + gzip.compress(RED.encode()), "compressed data"),
        (
            (GREEN + "\n".join(json.dumps({"log": line}) for line in RED.split("\n"))).encode(),
            "cannot be read",
        ),
        (
            f'{GREEN}<testsuite><testcase name="a"><failure/></testcase></testsuite>'.encode(),
            "cannot be read",
        ),
        (b"PK\x03\x04 and no more", "cannot read"),
    ],
    ids=range(5),
)
def test_a_part_that_cannot_be_read_is_named(data, words):
    Path("job.log").write_bytes(data)
    said = rankwise("triage", "job.log")
    assert (said.status, words in said.words) == (2, True), said.words


@pytest.mark.parametrize("line_end", ["\n", "\n\n", "\r\r\n"])
def test_a_childs_traceback_in_an_error_is_one_cause_however_lines_end(line_end):
    body = prefixed(
        "E       ", "RuntimeError: the child failed (exit code 1):\n" + traceback("KeyError: 'x'")
    )
    log = report("test_a", f"{body}\nt.py:6: RuntimeError\n") + summary(test_a="RuntimeError: the child...")
    Path("job.log").write_bytes(log.replace("\n", line_end).encode())
    assert rankwise("triage", "job.log").group["cause"] == "KeyError: 'x'"


DEATHS = [
    "[2025-01-01 00:00:00,000] [ERROR] [launch.py:434] ['main.py'] exits with return code = -9",
    "command terminated with exit code 137",
    "mpirun noticed that process rank 1 with PID 0 on node a exited on signal 9 (Killed).",
    "slurmstepd: error: *** JOB 1 ON node-a CANCELLED AT 2025-01-01T00:00:00 ***",
    "ERROR: Job failed: execution took longer than 1h0m0s seconds",
    "trainer-1 exited with code 139",
    "=>> PBS: job killed: walltime 3620 exceeded limit 3600",
    "Build was aborted",
    "ERROR: the wheel is too large",
    "ImportError: a.so",
    'a1f3 Traceback (most recent call last):\n7bc0   File "a.py", line 1, in f\ne9d2 KeyError: 1',
]


@pytest.mark.parametrize("line", DEATHS)
def test_a_job_that_dies_after_its_tests(line):
    know("KeyError")
    for tests in (GREEN, RED):
        assert triage_log(f"{tests}{line}\n{TRAINING}").status == 1


@pytest.mark.parametrize(
    "later",
    [
        "trainer-1 exited with code 0\n",
        "Exception ignored in: <function f>\n" + traceback("OSError: timed out"),
        "a.py:1: UserWarning: 2 workers were killed\n",
        "0 errors, 0 cancelled\nwrote out/killed/index.html\n",
        "error: could not lock config file\nCleaning up orphan processes\n",
        "##[group]Run ./check\nfail 'exit code 3'\n##[endgroup]\n",
        f"ERROR: pip's dependency resolver has doubts\n{GREEN}",
    ],
)
def test_what_a_job_that_succeeds_says_after_its_tests(later):
    assert triage_log(GREEN + later).status == 0


def test_the_infrastructure_excuses_only_what_it_can_have_caused():
    outage = "curl: (6) Could not resolve host: a.example\n"
    assert triage_log(GREEN + outage + EXIT).status == 0
    assert triage_log(GREEN + outage + "command terminated with exit code 137\n").status == 1
    assert triage_log(outage + EXIT + GREEN + "3 files are not formatted\n" + EXIT).status == 1


def test_a_process_that_was_killed_before_the_tests():
    assert triage_log("trainer-2 exited with code 137\n" + GREEN).status == 1
    assert triage_log("apt-get exited with code 100, so once more\n" + GREEN).status == 0


def test_another_error_code_is_not_the_failure_of_the_base():
    base = junit("base.xml", {"t.test_a": "RuntimeError: error code 2 on device 0"})
    for error, status in (("error code 2 on device 1", "on-base"), ("error code 700 on device 0", "new")):
        run = junit("a.xml", {"t.test_a": f"RuntimeError: {error}"})
        assert rankwise("triage", run, "--base", base).statuses == [status]


def test_failed_tests_account_for_their_own_exit_status():
    know("KeyError")
    later = (
        "command terminated with exit code 1\nERROR: py311: commands failed\nERROR: Job failed: exit code 1\n"
    )
    assert triage_log(RED + later).status == 0
    assert triage_log(GREEN + "command terminated with exit code 1\n").status == 1


@pytest.mark.parametrize("between", [TRAINING, "Successfully installed numpy\n"], ids=["long", "short"])
@pytest.mark.parametrize(
    "end",
    [
        "[rank0]: Watchdog caught collective operation timeout: WorkNCCL(SeqNum=8)\n",
        "E0626 06:25:00.000000 1 api.py:869] failed (exitcode: 1) local_rank: 0 (pid: 2) of binary: python\n",
        EXIT,
    ],
)
@pytest.mark.parametrize(
    "trouble",
    [
        "WARNING: Retrying after [Errno -3] Temporary failure in name resolution\n",
        "429 Client Error: Too Many Requests\n",
        traceback("HTTPError: 503 Server Error"),
    ],
)
def test_a_retry_that_succeeded_excuses_nothing(trouble, between, end):
    assert triage_log(trouble + between + end).statuses == ["new"]


def test_output_goes_to_one_test_of_those_that_share_a_function():
    output = traceback("OSError: no weights").replace("in f", "in test_a")
    reports = "".join(f"___ test_a[{size}] ___\nE   {WRAPPER}\n" for size in (1, 2))
    said = triage_log(f"{output}=== FAILURES ===\n{reports}=== 2 failed in 1.0s ===")
    assert sorted(group["cause"] for group in said["groups"]) == ["OSError: no weights", WRAPPER]


def test_a_known_error_in_a_group_does_not_cover_for_the_others():
    know("KeyError")
    members = "".join(
        f"  +---------------- {number} ----------------\n    | {error}\n"
        for number, error in enumerate(["KeyError: 'x'", "TimeoutError: timed out"], 1)
    )
    head = '  + Exception Group Traceback (most recent call last):\n  |   File "t.py", line 2, in test_a\n'
    body = f"{head}  | ExceptionGroup: two (2 sub-exceptions)\n{members}"
    assert sorted(triage_log(report("test_a", body) + summary(test_a="...")).statuses) == ["known", "new"]


def test_zipped_logs():
    with zipfile.ZipFile("logs.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("0_lint.txt", "all is well\n")
        archive.writestr("1_test.txt", "\ufeff" + RED + EXIT)
        archive.writestr("test/3_Run pytest.txt", RED + EXIT)
        archive.writestr("more/green.log.gz", gzip.compress(GREEN.encode()))
    said = rankwise("triage", "logs.zip")
    assert is_the_one_failure(said)
    assert said["counts"] == {"passed": 3, "failed": 1}


def test_skips_are_grouped_by_reason():
    lines = "SKIPPED [3] t.py:4: needs 4 GPUs\nSKIPPED [2] t.py:9: needs 8 GPUs\nSKIPPED [1] u.py: no apex\n"
    said = triage_log(f"=== short test summary info ===\n{lines}=== 1 passed, 6 skipped in 1.0s ===")
    assert [(one["reason"], one["count"]) for one in said["skips"]] == [("needs 4 GPUs", 5), ("no apex", 1)]
    case = '<testcase classname="t" name="{}"><skipped message="no apex"/></testcase>'
    said = rankwise("triage", write("a.xml", f"<testsuite>{case.format('a')}{case.format('b')}</testsuite>"))
    assert [one["tests"] for one in said["skips"]] == [["t.py::a", "t.py::b"]]
    assert "2 skipped: no apex" in said.words


def test_what_the_virtual_device_lacks_comes_after_the_users_bugs():
    lack = "NotImplementedError: Inductor is not supported on the virtual device"
    said = rankwise(
        "triage", junit("a.xml", {"t.test_a": lack, "t.test_b": lack, "t.test_c": "KeyError: 'x'"})
    )
    assert (said.status, [group["is_device_limit"] for group in said["groups"]]) == (1, [True, False])
    order = [said.words.index(words) for words in ("KeyError", "What the virtual device lacks", "Inductor")]
    assert order == sorted(order)


LINES = [
    *FRAGMENTS,
    *RED.splitlines(),
    *DEATHS,
    "curl: (6) Could not resolve host",
    "step 1",
    "    f(1)",
    "done",
]


def read(lines):
    results = Results("log")
    read_log([*GREEN.splitlines(), *lines], results)
    return list(results.failures), results.findings, results.counts


@settings(max_examples=60)
@given(st.lists(st.sampled_from(LINES), max_size=25))
def test_passing_over_plain_lines_changes_nothing(lines):
    quickly = read(lines * 3)
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(plain_lines, "_MAX_LENGTH", -1)
        assert read(lines * 3) == quickly


def test_colour_inside_its_words_does_not_make_a_death_a_plain_line():
    death = "worker 3 \x1b[1mtimed\x1b[0m out\n"
    assert triage_log(death * 2 + GREEN + death).status == 1


def test_an_error_that_looks_like_output_counts_after_any_number_of_plain_lines():
    def group(number, *errors):
        body = (
            '  + Exception Group Traceback (most recent call last):\n  |   File "t.py", line 2, in test_a\n'
        )
        body += "  | ExceptionGroup: two (2 sub-exceptions)\n"
        for index, error in enumerate(errors, 1):
            body += f"  +---------------- {index} ----------------\n" + prefixed("    | ", f"{error}\n")
        return report(f"test_{number}", body)

    write(
        "known-failures.toml",
        """
        [[failure]]
        tests = ["test_1"]
        issue = "#1"
        match = "Diverged"
        [[failure]]
        tests = ["test_2"]
        issue = "#2"
        match = "KeyError"
    """,
    )
    log = group(1, "optim.Diverged: step 1", "optim.Diverged: step 2")
    log += group(2, f"KeyError: 'x'\n{TRAINING.strip()}", "optim.Diverged: step 3")
    said = triage_log(log + summary(test_1="...", test_2="..."))
    assert (said.status, "new" in said.statuses) == (1, True), said.words
