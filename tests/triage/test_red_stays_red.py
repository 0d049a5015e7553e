"""Whatever made pytest fail, the record, the JUnit file and the log all keep triage from being green."""

import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
from junitparser import JUnitXml

from tests.support import outside_environment
from tests.triage.support import ONLY_OUR_PLUGIN, python, rankwise, write

FORMATS = ("jsonl", "xml", "log")
HEADER = """\
import os, signal, pytest
NEW = os.environ["RUN"] == "run"

@pytest.fixture
def place(request):
    if NEW and request.node.name == os.environ.get("SETUP"):
        raise KeyError("new in set-up")
    yield
    if NEW and request.node.name == os.environ.get("TEARDOWN"):
        raise KeyError("new in teardown")
"""
ENDS = {"passes": "pass", "old": "raise ValueError('old bug')", "known": "raise OSError('known bug')"}
IN_A_TEST = {
    "another error": "raise KeyError('new')",
    "an assertion": "assert not NEW",
    "a subtest": "with subtests.test(part=1): raise KeyError('new')",
    "words of a full disk": "pytest.fail('should have said: No space left on device')",
    "a full disk by hand": "raise RuntimeError('wanted no [Errno 28] No space left on device')",
    "words of a lost peer": "raise RuntimeError('Connection closed by peer')",
    "an interrupt": "raise KeyboardInterrupt",
    "exit with 0": "pytest.exit('no GPU', returncode=0)",
    "exit with 1": "pytest.exit('no GPU', returncode=1)",
    "a kill": "os.kill(os.getpid(), signal.SIGKILL)",
    "a quiet exit": "os._exit(0)",
    "a plugin's stop": "request.session.shouldfail = 'out of time'",
    "a plugin's count": "request.session.testsfailed += 1",
}
IN_CONFTEST = {
    "a broken conftest": "import no_such_module",
    "an internal error": "def pytest_runtest_logfinish(): raise KeyError('new')",
    "a status from a hook": "def pytest_sessionfinish(session): session.exitstatus = 7",
    "an error in clean-up": "def pytest_unconfigure(): raise KeyError('new')",
}
FAULTS = [*IN_A_TEST, *IN_CONFTEST, "set-up", "teardown", "collection", "hidden by -x", "not run"]
STYLES = [[], ["-q"], ["-v"], ["--tb=short"], ["--tb=native", "-rA"], ["--tb=no"], ["-s", "--color=yes"]]


@pytest.fixture(scope="module")
def run_pytest():
    with subprocess.Popen(
        [sys.executable, Path(__file__).with_name("forking_pytest.py")],
        env={**outside_environment(), **ONLY_OUR_PLUGIN, "COLUMNS": "200", "PYTHONDONTWRITEBYTECODE": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as server:

        def run(name, *options):
            print(json.dumps([str(Path.cwd()), name, options]), file=server.stdin, flush=True)
            return int(server.stdout.readline())

        yield run


def write_suite(ends, fault, victim):
    """The fault is there only in the run that is named `run`."""
    source = HEADER
    for number, end in enumerate(ends):
        if number == victim and fault == "not run":
            source += "@pytest.mark.xfail(NEW, reason='later', run=False)\n"
        source += f"def test_{number}(place, subtests, request):\n"
        if number == victim and fault in IN_A_TEST:
            source += f"    if NEW:\n        {IN_A_TEST[fault]}\n"
        source += f"    {ENDS[end]}\n"
    if fault in ("set-up", "teardown"):
        source += f"os.environ[{fault.replace('-', '').upper()!r}] = 'test_{victim}'\n"
    if fault == "hidden by -x":
        source += f"def test_old(): {ENDS['old']}\ndef test_last(): assert not NEW\n"
    write("test_a.py", source)
    if fault == "collection":
        write("test_b.py", "import os\nassert os.environ['RUN'] != 'run'\ndef test_b(): pass")
    if fault in IN_CONFTEST:
        write("conftest.py", f"import os\nif os.environ['RUN'] == 'run':\n    {IN_CONFTEST[fault]}")


def check(run_pytest, seed, fault):
    chance = random.Random(seed)
    ends = chance.choices(list(ENDS), k=chance.randint(1, 4))
    victim = chance.randrange(len(ends))
    if fault == "not run":
        ends[victim] = "passes"
    write_suite(ends, fault, victim)
    # pytest reads the first of these too, and only triage the second.
    ledger = chance.choice(["known-failures.toml", "elsewhere.toml"])
    known = [f"test_{number}" for number, end in enumerate(ends) if end == "known"]
    write(ledger, f'[[failure]]\ntests = {known}\nissue = "#1"\nmatch = "known bug"' if known else "")
    options = chance.choice(STYLES) + ["-x"] * (fault == "hidden by -x")
    run_pytest("base", *options)
    for kind in FORMATS:
        Path(f"run.{kind}").write_bytes(Path(f"base.{kind}").read_bytes())  # Left by an earlier run.
    run_pytest("run", *options)
    for kind in FORMATS:
        said = rankwise("triage", f"run.{kind}", "--base", f"base.{kind}", "--ledger", ledger)
        assert (said.status != 0) == (fault is not None), (kind, ends, options, said.words)


@pytest.mark.parametrize(("seed", "fault"), list(enumerate([*FAULTS, None, None, None])))
def test_a_new_fault_is_never_green(run_pytest, seed, fault):
    check(run_pytest, seed, fault)


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "fault"), list(enumerate([*FAULTS, None, None, None] * 4, 100)))
def test_a_new_fault_is_never_green_in_more_suites(run_pytest, seed, fault):
    check(run_pytest, seed, fault)


RANKS_HEADER = """\
import ctypes, os, signal, pytest, torch.distributed as dist
NEW = os.environ["RUN"] == "run"

@pytest.fixture
def later():
    steps = []
    yield steps
    for step in steps:
        step()
"""
ON_A_RANK = {
    "another error": "raise KeyError('new')",
    "an error of the same type": "raise ValueError('new')",
    "an assertion": "assert not NEW",
    "words of a lost peer": "raise RuntimeError('Connection closed by peer')",
    "words of a time-out": "raise TimeoutError('timed out')",
    "a crash": "ctypes.string_at(0)",
    "an abort": "os.abort()",
    "a kill": "os.kill(os.getpid(), signal.SIGKILL)",
    "a quiet exit": "os._exit(0)",
    "teardown": "later.append(lambda: {}['new'])",
}


def write_ranks_suite(chance):
    """One rank of each test ends as on the base, and another has a new fault. Returns those that have one."""
    source, faulty = RANKS_HEADER, set()
    cases = [(end, fault) for end in ENDS for fault in [*chance.sample(list(ON_A_RANK), 4), None]]
    for number, (end, fault) in enumerate(cases):
        size = chance.randint(2, 3)
        first, second = chance.sample(range(size), 2)
        source += f"@pytest.mark.ranks({size}, devices=['cpu'])\ndef test_{number}(world, later):\n"
        source += f"    dist.barrier()\n    if world.rank == {first}:\n        {ENDS[end]}\n"
        if fault is not None:
            source += f"    if NEW and world.rank == {second}:\n        {ON_A_RANK[fault]}\n"
            faulty.add(f"test_{number}")
    write("test_a.py", source)
    return faulty


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "ledger"), [(0, "known-failures.toml"), (1, "elsewhere.toml")])
def test_a_new_fault_on_any_rank_is_never_excused(run_pytest, seed, ledger):
    chance = random.Random(seed)
    faulty = write_ranks_suite(chance)
    # In a test that pytest finds listed, every rank is heard out, so no outcome depends on timing.
    entry = '[[failure]]\ntests = ["test_a.py"]\nissue = "#1"\nflaky = true\nmatch = "{}"'
    write("known-failures.toml", entry.format("some other bug"))
    write(ledger, entry.format("known bug"))
    options = chance.choice([[], ["-v"], ["--tb=short"]])
    run_pytest("base", *options)
    run_pytest("run", *options)
    for kind in FORMATS:
        said = rankwise("triage", f"run.{kind}", "--base", f"base.{kind}", "--ledger", ledger)
        new = [test for group in said["groups"] if group["status"] == "new" for test in group["tests"]]
        assert {test.partition("::")[2].partition("[")[0] for test in new} == faulty, (kind, said.words)


OLD = "def test_old(): raise ValueError('old bug')\n"


def statuses_against_base():
    return [rankwise("triage", f"run.{kind}", "--base", f"base.{kind}").status for kind in FORMATS]


def test_a_flaky_known_failure_that_passed_on_the_base_is_green(run_pytest):
    write(
        "test_a.py",
        f"{HEADER}@pytest.mark.known_failure('#1', 'assert', flaky=True)\ndef test_a(): assert not NEW",
    )
    assert [run_pytest("base"), run_pytest("run")] == [0, 0]
    assert statuses_against_base() == [0, 0, 0]


def test_a_plain_test_is_listed_for_the_device_that_it_failed_on(run_pytest):
    write("test_a.py", OLD)
    run_pytest("run", "--rankwise-device=cpu")
    assert rankwise("known", "add", "run.jsonl", "--issue", "#1")["entries"][0]["devices"] == ["cpu"]


def test_a_stop_that_was_asked_for_leaves_the_totals_in_junit(run_pytest):
    write("test_a.py", f"{OLD}def test_next(): pass")
    run_pytest("run", "-x")
    (suite,) = JUnitXml.fromfile("run.xml")
    assert (suite.tests, suite.failures, suite.errors) == (1, 1, 0)
    assert [one.name for one in suite.properties()] == ["rankwise.incomplete-run"]


def test_a_coverage_threshold_beside_an_old_failure(run_pytest):
    write("unused.py", "def f():\n    return 1")
    write("test_a.py", f"import unused\n{OLD}")
    run_pytest("base")
    run_pytest("run", "-p", "pytest_cov", "--cov=unused", "--cov-fail-under=100")
    assert statuses_against_base() == [1, 1, 1]
    (suite,) = JUnitXml.fromfile("run.xml")
    assert (suite.errors, [case.name for case in suite]) == (1, ["test_old", "failed-outside-tests"])


def test_a_time_limit_for_the_session(run_pytest):
    write("test_a.py", "def test_first(): pass\ndef test_second(): assert 0")
    run_pytest("run", "-p", "pytest_timeout", "--session-timeout=0.000001")
    assert [rankwise("triage", f"run.{kind}").status for kind in FORMATS] == [1, 1, 1]


@pytest.mark.slow
def test_a_failure_on_one_of_the_workers_that_all_run_a_test_is_not_flaky(run_pytest):
    source = """
        import os, time
        def test_a():
            assert os.environ["PYTEST_XDIST_WORKER"] != "gw0"
            time.sleep(1)
    """
    write("test_a.py", source)
    run_pytest("run", "-p", "xdist", "--dist=each", "--tx=2*popen")
    assert [rankwise("triage", f"run.{kind}").statuses for kind in FORMATS] == [["new"]] * 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault", ["atexit.register(ctypes.string_at, 0)", "os.kill(PYTEST, signal.SIGINT); time.sleep(60)"]
)
def test_a_rank_that_fails_the_run_and_no_test(run_pytest, fault):
    source = f"""
        import atexit, ctypes, os, signal, time, pytest
        PYTEST = os.getpid()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        {OLD}
        @pytest.mark.ranks(2, devices=["cpu"], reuse=True)
        def test_ranks(world):
            if world.rank: {fault}
    """
    write("test_a.py", source)
    run_pytest("base", "-k", "test_old")
    run_pytest("run")
    assert statuses_against_base() == [1, 1, 1]


@pytest.mark.parametrize("kind", ["record", "json", "html"])
def test_a_full_disk_gives_one_line(kind):
    """A limit on the size of files makes writes fail as a full disk does, and needs no privileges."""
    source = """
        import resource, sys, pytest
        sys.dont_write_bytecode = True  # Python would leave cut-off files in its caches.
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        @pytest.mark.parametrize("number", range(60))
        def test_a(number): pass
    """
    write("test_a.py", source)
    ran = python("-m", "pytest", "-qs", "-p", "no:cacheprovider", f"--rankwise-{kind}=out")
    assert (ran.returncode, "60 passed" in ran.stdout, "Traceback" in ran.stdout) == (4, True, False)
    assert (
        ran.stdout.strip().splitlines()[-1]
        == f"ERROR: rankwise: cannot write {Path.cwd()}/out: File too large"
    )


def test_a_full_disk_behind_standard_output_gives_one_line():
    command = [sys.executable, "-m", "rankwise", "triage", write("a.log", "=== 1 passed in 1.0s ===")]
    with open("/dev/full", "w") as full:
        ran = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert (ran.returncode, ran.stderr) == (2, "rankwise: cannot write the output: No space left on device\n")
