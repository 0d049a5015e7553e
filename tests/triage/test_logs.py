"""Kinds of log that cannot be made here: other CI services, compilers, plugins and GPUs."""

from itertools import zip_longest

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankwise.triage.readers.logs.reading import read_log
from rankwise.triage.results import Results
from tests.triage.support import triage_log, write

EXIT = "##[error]Process completed with exit code 1.\n"
NOISE = "copying a file\n" * 60


def traceback(error, line=7):
    return f'Traceback (most recent call last):\n  File "train.py", line {line}, in f\n    run()\n{error}\n'


def prefixed(prefix, text):
    return "".join(f"{prefix}{line}\n" for line in text.splitlines())


def report(test, body):
    return f"===== FAILURES =====\n_____ {test} _____\n{body}"


def summary(**errors):
    lines = "".join(f"FAILED t.py::{test} - {error}\n" for test, error in errors.items())
    return f"=== short test summary info ===\n{lines}=== {len(errors)} failed, 3 passed in 1.00s ===\n"


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (
            "FAILED: a.o\na.cpp:12:3: error: 'x' was not declared\na.cpp:13:1: error: expected ';'\n",
            "not declared",
        ),
        (
            'k.cu(40): error: identifier "y" is undefined\nninja: build stopped: subcommand failed.\n',
            "identifier",
        ),
        ("C:\\src\\a.cpp(9,2): error C2039: 'f': is not a member\n", "C2039"),
        (
            "/usr/bin/ld: a.o: undefined reference to `f()'\ncollect2: error: ld returned 1\n",
            "undefined reference",
        ),
        ("a.c:1:1: fatal error: b.h: No such file\n" + traceback("subprocess.CalledProcessError: x"), "b.h"),
        ("CMake Error at CMakeLists.txt:4 (message):\n  no compiler\n", "CMake Error"),
        ("run.sh: line 4:  81 Segmentation fault      (core dumped) python a.py\n", "Segmentation fault"),
        (
            "terminate called after throwing an instance of 'c10::Error'\n  what():  bad stream\n",
            "bad stream",
        ),
        ("ERROR: No matching distribution found for torch==9\n" + EXIT, "No matching distribution"),
        ("##[error]The action 'Test' has timed out after 30 minutes.\n", "timed out"),
        ("curl: (6) Could not resolve host: a.example\n" + NOISE + EXIT, "exit code 1"),
        ("checking\n3 files are not formatted\ndone\n+ exit 1\n" + EXIT, "3 files are not formatted"),
        ("Segmentation fault from GPU at 0xff00\nFatal Python error: Aborted\n", "from GPU"),
        (traceback("torch._dynamo.exc.Unsupported: x").replace("  ", ""), "Unsupported: x"),
        (prefixed("1: ", traceback("KeyError: 'a'")) + "srun: error: task 1: Exited\n", "KeyError"),
        (
            traceback("Unsupported: x") + 'from user code:\n  File "a.py", line 1, in f\n    g()\nDone\n',
            ": x",
        ),
        (traceback("ValidationError: 1 validation error for Config\n  too long"), "too long"),
        (traceback("DistBackendError: NCCL error\nncclSystemError: x\nLast error:\nno shm"), "no shm"),
        ("Got exit code -11 (SIGSEGV)\n" + EXIT, "SIGSEGV"),
        ('+ echo "No space left on device"\n' + EXIT, "exit code 1"),
        (traceback("ImportError: libx.so") + "##[error]No space left on device\n", "libx.so"),
        (traceback("RuntimeError: backend='inductor' raised:\nKeyError: 'buf0'"), "raised: KeyError: 'buf0'"),
    ],
)
def test_a_job_that_fails_outside_its_tests(log, cause):
    said = triage_log(log)
    assert cause in said.group["cause"]
    assert (said.status, said.group["status"], said.group["tests"]) == (1, "new", [])


@pytest.mark.parametrize(
    "log",
    [
        "Error response from daemon: manifest unknown\n##[error]Docker pull failed with exit code 1\n"
        + NOISE,
        "##[error]Error: pod failed to come online\n" + EXIT + "##[error]TypeError: x is null\n" + EXIT,
        "##[error]The runner has received a shutdown signal.\n##[error]The operation was canceled.\n",
        "fatal: unable to access 'https://a.example/': The requested URL returned error: 502\n" + EXIT,
        traceback("OSError: [Errno 28] No space left on device") + EXIT,
    ],
)
def test_infrastructure_is_a_warning_unless_strict(log):
    said = triage_log(log)
    assert (said.status, said.statuses, said.codes) == (0, ["infrastructure"], ["infrastructure"])
    assert triage_log(log, "--strict").status == 1


@pytest.mark.parametrize(
    "later",
    [
        "Fatal Python error: Aborted\n" + EXIT,
        "Command took >30min, returning 124\n" + EXIT,
        "test_nn 1/1 failed!\n" + EXIT,
        traceback("RuntimeError: Timed out waiting for recv") + EXIT,
        NOISE + "ERROR: No matching distribution found for x\n",
    ],
)
def test_trouble_with_the_network_does_not_excuse_what_fails_later(later):
    assert triage_log("curl: (6) Could not resolve host: a.example\n" + later).statuses == ["new"]


def test_cleaning_up_a_container_does_not_excuse_a_failure():
    said = triage_log("ERROR: bad style\nError response from daemon: No such container: a\n" + EXIT)
    assert (said.statuses, said.group["cause"]) == (["new"], "ERROR: bad style")


def test_a_test_that_gets_a_server_error_is_not_the_infrastructure():
    assert triage_log(summary(test_api="HTTPError: 503 Server Error")).statuses == ["new"]


@pytest.mark.parametrize(
    "prefix",
    [
        "[rank{}]: ",
        "[default{}]:",
        "[1,{}]<stderr>:",
        "[2026-07-13T19:39:36Z] [rank{}]:E0423 16:29:27.270000 357 torch/common_distributed.py:768] ",
        "test\tRun tests\t2026-07-30T10:55:18.2467887Z \x1b[31m[rank{}]:\x1b[0m ",
    ],
)
def test_interleaved_ranks(prefix):
    errors = ["RuntimeError: Connection closed by peer", "ValueError: bad shard", "ValueError: bad shard"]
    ranks = [
        prefixed(prefix.format(rank), traceback(error, line=rank + 1)) for rank, error in enumerate(errors)
    ]
    lines = zip_longest(*(text.splitlines(keepends=True) for text in ranks), fillvalue="")
    group = triage_log("".join(line for turn in lines for line in turn)).group
    assert (group["cause"], group["ranks"], group["location"]["line"]) == ("ValueError: bad shard", [1, 2], 2)


def test_the_rank_that_never_came_is_at_fault_for_a_timeout():
    watchdog = (
        "[rank0]:[E101 10:00:00.1 ProcessGroupNCCL.cpp:616] Watchdog caught collective operation timeout: x\n"
    )
    table = "".join(
        f"  rank      : {rank} (local_rank: {rank})\n  exitcode  : {code} (pid: 1)\n"
        for rank, code in ((1, -15), (0, -6))
    )
    group = triage_log(watchdog + table).group
    assert (group["labels"]["symptom"], group["ranks"]) == ("timeout", [1])


WRAPPER = "RuntimeError: Engine core initialization failed. See root cause above."


def test_the_error_beneath_a_wrapper_is_found_in_the_output():
    engine = prefixed(
        "(EngineCore pid=7) ERROR 07-13 19:32:43 [core.py:586] ", traceback("OSError: no weights")
    )
    captured = report("test_a", f"E   {WRAPPER}\n----- Captured stderr call -----\n{engine}")
    uncaptured = f"t.py::test_a \n{engine}FAILED\n" + report("test_a", f"E   {WRAPPER}\n")
    for log in (captured, uncaptured):
        assert triage_log(log + summary(test_a=WRAPPER)).group["cause"] == "OSError: no weights"


@pytest.mark.parametrize(
    "wrapper",
    [
        "RuntimeError: Server exited unexpectedly.",
        "RuntimeError: Server failed to start in time.",
        "RuntimeError: Worker failed, please check the stack trace above",
        "InternalServerError: 500. See stack trace (above) for the root cause.",
        "Exception: WorkerProc initialization failed. See stack trace for root cause.",
    ],
)
def test_tests_whose_server_died_join_its_error(wrapper):
    server = prefixed("(Worker pid=7) ", traceback("OSError: no weights"))
    group = triage_log(server + summary(test_a=wrapper, test_b=wrapper)).group
    assert (group["cause"], len(group["tests"])) == ("OSError: no weights", 2)


def test_a_crashed_xdist_worker_is_one_failure_of_its_test():
    crash = "worker 'gw0' crashed while running 't.py::test_a'"
    group = triage_log(
        report("t.py", f"[gw0] linux -- Python 3.10\n{crash}\n") + summary(test_a="w...")
    ).group
    assert (group["cause"], group["tests"]) == (crash, ["t.py::test_a"])


def test_a_log_that_starts_in_the_middle_of_a_run():
    engine = prefixed("(EngineCore pid=7) ", traceback("OSError: no weights"))
    group = triage_log(engine + summary(test_a=WRAPPER, test_b=WRAPPER)).group
    assert (group["cause"], len(group["tests"])) == ("OSError: no weights", 2)
    assert triage_log("E   KeyError: 'x'\n=== 1 failed in 1.0s ===").group["cause"] == "KeyError: 'x'"


def test_bare_wrappers_do_not_borrow_another_tests_cause():
    said = triage_log(summary(test_a=WRAPPER, test_b=WRAPPER, test_c="OSError: no driver"))
    assert [(group["cause"], len(group["tests"])) for group in said["groups"]] == [
        (WRAPPER, 2),
        ("OSError: no driver", 1),
    ]
    said = triage_log(summary(test_a=WRAPPER, test_b="OSError: no driver", test_c="KeyError: 'x'"))
    assert len(said["groups"]) == 3


@pytest.mark.parametrize(
    "error",
    ["AssertionError: Tensor-likes are not close!", "RuntimeError: Process 0 exited with error code 10"],
)
def test_a_generic_message_does_not_make_two_failures_one(error):
    assert len(triage_log(summary(test_a=error, test_b=error))["groups"]) == 2


def test_a_generic_message_from_one_line_does():
    error = "AssertionError: Tensor-likes are not close!"
    log = "".join(
        report(f"test_{name}", traceback(error, line=line))
        for name, line in zip("abc", (5, 5, 9), strict=True)
    )
    assert [group["tests"] for group in triage_log(log)["groups"]] == [["test_a", "test_b"], ["test_c"]]


def test_sizes_and_addresses_do_not_split_a_cause():
    said = triage_log(
        summary(
            test_cuda_bfloat16="OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.",
            test_fsdp_cuda="OutOfMemoryError: CUDA out of memory. Tried to allocate 512 MiB. Process 7 has",
        )
    )
    labels = {"symptom": "out-of-memory", "module": ["fsdp"], "device": ["cuda"], "dtype": ["bfloat16"]}
    assert said.group["labels"] == labels


def test_a_summary_that_was_cut_is_completed_from_the_report_above():
    log = "E   ImportError: a.so: undefined symbol: f\n" + summary(test_a="ImportError: a...")
    assert triage_log(log).group["cause"] == "ImportError: a.so: undefined symbol: f"


FAILING_RUN = "=== test session starts ===\nt.py::test_a FAILED [1.0s] [100%]\n" + summary(
    test_a="KeyError: 'x'"
)
PASSING_RUN = "=== test session starts ===\nt.py::test_a PASSED [1.0s] [100%]\n=== 1 passed in 1.0s ===\n"
RETRY = "Got exit code 1, retrying (retries left=1)\n"


@pytest.mark.parametrize(
    ("log", "status"),
    [
        (FAILING_RUN + RETRY + PASSING_RUN, "flaky"),
        ("t.py::test_a RERUN\n" + PASSING_RUN.partition("\n")[2], "flaky"),
        (FAILING_RUN + RETRY + FAILING_RUN + "FAILED CONSISTENTLY: test/t.py::test_a\n" + EXIT, "new"),
        (
            "t.py::test_a ('RERUN', {'yellow': True}) [1.0s] [100%]\nt.py::test_a PASSED\n1 passed in 1s",
            "flaky",
        ),
        (FAILING_RUN + "BACKEND=nccl\n" + PASSING_RUN, "new"),
        (FAILING_RUN + RETRY + PASSING_RUN + FAILING_RUN, "new"),
        (prefixed("[default1]:", FAILING_RUN) + prefixed("[default0]:", PASSING_RUN), "new"),
    ],
)
def test_only_a_pass_on_a_retry_is_flaky(log, status):
    assert triage_log(log).statuses == [status]


def test_an_internal_error_of_pytest():
    said = triage_log(prefixed("INTERNALERROR> ", traceback("KeyError: 'x'")) + "3 passed in 1.0s")
    assert (said.group["cause"], said.codes) == ("KeyError: 'x'", ["new-failure", "incomplete-run"])


def test_an_error_that_a_passing_test_logged_is_no_failure():
    said = triage_log(PASSING_RUN.replace("t.py::", traceback("KeyError: 'x'") + "t.py::"))
    assert (said.status, said["groups"]) == (0, [])
    said = triage_log("t.py::test_a\n" + traceback("KeyError: 'x'") + "PASSED\nt.py::test_b\n")
    assert (said.codes, said["groups"]) == (["incomplete-run"], [])


STOPS = [
    "Command took >30min, returning 124\n",
    "test_other 1/1 failed!\n",
    "[  FAILED  ] Tensor.Add (0 ms)\n",
    "ERROR: file or directory not found: t2.py\n",
    "FAIL Required test coverage of 90% not reached.\n",
    "##[error]The operation was canceled.\n",
    "##[error]Process completed with exit code 139.\n",
]
COMPLAINTS = ["a/t 1/1 failed!\n", "make: *** [test] Error 1\n", "srun: error: task 0: Exited\n"]


@pytest.mark.parametrize(
    "later",
    [traceback("KeyError: 'x'"), EXIT, "Segmentation fault (core dumped)\n", "ImportError: a.so\n"],
)
def test_a_failure_after_passing_tests_is_not_lost(later):
    assert triage_log(PASSING_RUN + later).statuses == ["new"]


@pytest.mark.parametrize("line", STOPS + COMPLAINTS)
def test_a_failed_command_beside_passing_tests_is_not_lost(line):
    assert triage_log(PASSING_RUN + line).statuses == triage_log(line + PASSING_RUN).statuses == ["new"]


def test_what_a_passing_test_prints_is_no_failed_command():
    printed = "".join(COMPLAINTS)
    assert triage_log(PASSING_RUN.replace("t.py::", printed + "t.py::")).status == 0


def know(match):
    write("known-failures.toml", f'[[failure]]\ntests = ["test_a"]\nissue = "#1"\nmatch = "{match}"')


@pytest.mark.parametrize("later", [*STOPS, traceback("TimeoutError: timed out")])
def test_a_known_failure_does_not_cover_for_the_rest_of_the_job(later):
    know("KeyError")
    assert triage_log(FAILING_RUN + "".join(COMPLAINTS) + EXIT).status == 0
    said = triage_log(FAILING_RUN + later)
    assert (said.status, said.statuses, said.codes) == (1, ["known"], ["incomplete-run"])


@pytest.mark.parametrize(
    ("collected", "later", "status"), [(4, "", 0), (9, "", 1), (9, RETRY + PASSING_RUN, 0)]
)
def test_a_known_failure_that_stops_the_run_hides_the_tests_after_it(collected, later, status):
    know("KeyError")
    log = FAILING_RUN.replace("=== 1 failed", "!!! stopping after 1 failures !!!\n=== 1 failed")
    assert triage_log(log.replace("===\n", f"===\ncollected {collected} items\n", 1) + later).status == status


def test_a_known_error_in_teardown_does_not_cover_for_the_test():
    know("KeyError")
    log = "FAILED t.py::test_a - OSError: x\nERROR t.py::test_a - KeyError: 'x'\n1 failed, 1 error in 1.0s"
    assert triage_log(log).statuses == ["new", "known"]


@pytest.mark.parametrize(("match", "status"), [("[Errno 28]", "new"), ("[Kk]eyError", "known")])
def test_words_in_brackets_are_not_a_set_of_characters(match, status):
    know(match)
    assert triage_log(FAILING_RUN).statuses == [status]


FRAGMENTS = f"""{FAILING_RUN}{RETRY}{EXIT}{report("T.test_a (i=1)", traceback(WRAPPER))}
E   x
E
>   f()
a.py:1: KeyError
[rank1]:
error[deadlock]: ranks 0-1 wait
  rank 0  a.py:1  f()
error[rank-failed]: x
FAIL: test_a (m.T)
Ran 1 test in 0.1s
OK
test_a (m.T) ...
ok
  + Exception Group Traceback
  +-+--- 1 ---
----- Captured log call -----
  exitcode  : -99 (pid: 1)
The above exception was the direct cause of the following exception:
  File "a.py", line 1 in f
""".splitlines()


@settings(max_examples=300)
@given(st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=8), max_size=30))
def test_no_order_of_lines_breaks_the_reader_or_loses_a_failed_test(lines):
    results = Results("log")
    read_log([*lines, "=== short test summary info ===", "FAILED z.py::test_z - KeyError: 'z'"], results)
    assert "z.py::test_z" in {failure.test for failure in results.failures}
    assert all(failure.cause.headline for failure in results.failures)
