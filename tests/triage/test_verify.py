"""`rankwise verify` on real repositories, and its verdicts on their own."""

from pathlib import Path

import pytest

from rankwise.investigate.hiding import Edit
from rankwise.records.finding import Finding, Location
from rankwise.records.run import Outcome, RankOutcome
from rankwise.triage.comparison import compare, verdict_of
from tests.triage.support import commit_all, git, rankwise, write

BROKEN = "def double(x): return x + 2\ndef half(x): return x / 2\n"
FIXED = BROKEN.replace("x + 2", "x * 2")
TESTS = (
    "from shapes import *\ndef test_double(): assert double(3) == 6\ndef test_half(): assert half(4) == 2\n"
)


@pytest.fixture
def _repository(tmp_path, monkeypatch):
    """Like an editable install, the path leads into the working tree."""
    monkeypatch.syspath_prepend(tmp_path / "src")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "src"))
    write("src/shapes.py", "import built\n" + BROKEN)
    write("src/built.py", "")
    write(".gitignore", "built.py")
    write("tests/test_shapes.py", TESTS)
    commit_all()


def verify(*arguments):
    said = rankwise("verify", "--base", "HEAD", *arguments)
    assert said.status == int(said["verdict"] != "fixed"), said.words
    return said["verdict"], {row["test"].rpartition("::")[2]: row["verdict"] for row in said["tests"]}


def every_file():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.usefixtures("_repository")
def test_a_fix_is_verified_and_the_repository_is_untouched():
    assert verify()[0] == "not fixed"
    write("src/shapes.py", "import built\n" + FIXED)
    before = every_file()
    assert verify() == ("fixed", {"test_double": "fixed", "test_half": None})
    assert every_file() == before


@pytest.mark.usefixtures("_repository")
def test_a_test_that_the_fix_adds_runs_on_the_old_code():
    write("src/shapes.py", FIXED)
    write(
        "tests/test_new.py",
        "from shapes import *\ndef test_real(): assert double(5) == 10\ndef test_idle(): pass",
    )
    assert verify("tests/test_new.py") == ("fixed", {"test_real": "fixed", "test_idle": None})
    assert verify("tests/test_new.py::test_idle")[0] == "not reproduced"


@pytest.mark.usefixtures("_repository")
def test_hiding_a_failure_in_the_ledger_or_by_deleting_it():
    write("known-failures.toml", '[[failure]]\ntests = ["test_double"]\nissue = "#1"\nmatch = "assert"')
    assert verify("tests/test_shapes.py::test_double")[0] == "hidden"
    git("rm", "--quiet", "tests/test_shapes.py")
    assert verify("tests/test_shapes.py::test_double")[0] == "hidden"


@pytest.mark.usefixtures("_repository")
def test_a_crash_fails_its_test_and_the_others_still_run():
    write("src/shapes.py", "import os\n" + BROKEN.replace("x + 2", "os.abort()").replace("x / 2", "0"))
    assert verify() == ("regressed", {"test_double": "not fixed", "test_half": "regressed"})


@pytest.mark.usefixtures("_repository")
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--base", "nowhere"], "git knows no commit 'nowhere'"),
        (["--base", "HEAD", "tests", "tests/typo"], "no test tests/typo"),
        (["--base", "HEAD", "../test_x.py"], "outside the repository"),
        (
            ["--base", "HEAD", "tests/test_shapes.py::test_half", "tests/test_shapes.py::test_typo"],
            "test_typo",
        ),
    ],
)
def test_wrong_usage(arguments, words):
    said = rankwise("verify", *arguments)
    assert (said.status, words in said.words) == (2, True)


@pytest.mark.usefixtures("_repository")
def test_a_run_that_a_hook_fails_is_no_fix():
    write("src/shapes.py", FIXED)
    write("conftest.py", "def pytest_sessionfinish(session): session.exitstatus = 1")
    said = rankwise("verify", "--base", "HEAD")
    assert (said.status, "though no test failed" in said.words) == (2, True)


@pytest.mark.usefixtures("_repository")
def test_a_test_that_was_gutted_is_hidden():
    write("tests/test_shapes.py", TESTS.replace("assert double(3) == 6", "double(3)"))
    assert verify() == ("hidden", {"test_double": "hidden", "test_half": None})


CHECK = "def test_a():\n    x = run()\n    step(x)\n    assert_close(x, 1, atol=0.1)\n"


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("t.py", CHECK.replace("assert_close(x, 1", "assert_close(x, x"), "fewer assertions"),
        ("t.py", CHECK.replace("assert_close(x, 1, atol=0.1)", "assert x == 1 or True"), "fewer assertions"),
        ("t.py", CHECK.replace("assert_close(x, 1, atol=0.1)", "assert x is not None"), "no longer compares"),
        ("t.py", CHECK.replace("    step", "    if x: return\n    step"), "returns early"),
        ("t.py", CHECK.replace("step(x)", "with suppress(Exception): step(x)"), "catches the error"),
        ("t.py", CHECK.replace("assert_close", "if x == 1: assert_close"), "under a condition"),
        ("t.py", CHECK.replace("0.1", "10"), "wider tolerance"),
        ("t.py", CHECK.replace("step(x)", "pass"), "only lost statements"),
        ("t.py", f"@pytest.mark.ranks(2, sanitize={{'stream_race': False}})\n{CHECK}", "switches off"),
        ("t.py", f"pytestmark = pytest.mark.ranks(sanitize=False)\n{CHECK}", "switches off"),
        ("model.py", "with rankwise.ignore('stream-race'): step()", "switches off stream-race"),
        ("pyproject.toml", '[tool.rankwise]\nignore = ["stream-race"]', "switches off stream-race"),
        ("pytest.ini", "[pytest]\nfilterwarnings = ignore", "only settings"),
        ("t.py", CHECK.replace("step(x)", "wait(x); step(x)"), None),
        ("t.py", CHECK.replace("x, 1", "x, 2"), None),
        ("t.py", f"{CHECK}@pytest.mark.ranks(2, sanitize=False)\ndef test_other(): return", None),
        ("model.py", "with rankwise.ignore('lost-result'): step()", None),
    ],
)
def test_asking_less_of_a_test_hides_its_failure(name, text, words):
    for tree in ("old", "new"):
        write(f"{tree}/t.py", CHECK)
        write(f"{tree}/pyproject.toml", "[tool.rankwise]")
    write(f"new/{name}", text)
    edit = Edit(Path("old"), Path("new"), Path(), [name], [name] if name == "t.py" else [])
    how = edit.how_it_hides("t.py::test_a[2]", [found_in("model.py")], passes_on_old_code=True)
    assert words in how if words else how == ""


def found_in(*paths, code="stream-race"):
    return Finding(code=code, message="", locations=tuple(Location(f"/a/{path}", 3) for path in paths))


def how_it_hides(old, new, error):
    for tree, files in (("old", old), ("new", {**old, **new})):
        for name, text in {"pyproject.toml": "[tool.rankwise]", **files}.items():
            write(f"{tree}/{name}", text)
    edit = Edit(Path("old"), Path("new"), Path(), list(new), ["t.py"] if "t.py" in new else [])
    return edit.how_it_hides("t.py::test_a", [error], passes_on_old_code=True)


@pytest.mark.parametrize(
    ("test", "error", "is_hidden"),
    [
        (CHECK, found_in("t.py"), False),
        (CHECK, found_in("t.py", "model.py"), True),
        (CHECK, found_in(), True),
        (CHECK, found_in("t.py", code="rank-failed"), True),
        (CHECK.replace("assert_close", "print"), found_in("t.py"), True),
    ],
)
def test_a_test_may_lose_only_a_line_that_was_itself_the_fault(test, error, is_hidden):
    assert bool(how_it_hides({"t.py": test}, {"t.py": test.replace("step(x)", "pass")}, error)) == is_hidden


STRICT = "[tool.rankwise]\nstrict = true"
QUIET = {"pytest.ini": "[pytest]\naddopts = --rankwise-ranks=1"}


@pytest.mark.parametrize(
    ("new", "code", "words"),
    [
        ({**QUIET, "CHANGES.md": "Mended."}, "rank-failed", "only settings"),
        ({**QUIET, "model.py": "x = 1  # Mended."}, "rank-failed", "only settings"),
        ({**QUIET, "model.py": "x = 2"}, "rank-failed", None),
        ({"pyproject.toml": "[tool.rankwise]", "model.py": "x = 2"}, "lost-result", "strict off"),
        (
            {"t.py": f"@pytest.mark.ranks(2, sanitize={{'nothing-checked': False}})\n{CHECK}"},
            "nothing-checked",
            "switches off",
        ),
    ],
)
def test_other_edits_do_not_cover_for_a_setting(new, code, words):
    old = {"t.py": CHECK, "model.py": "x = 1", "pyproject.toml": STRICT}
    how = how_it_hides(old, new, found_in(code=code))
    assert words in how if words else how == ""


@pytest.mark.slow
def test_a_strict_fix_on_ranks_says_what_was_checked():
    source = """
        import pytest, torch.distributed as dist

        @pytest.mark.ranks(2, devices=["cpu"])
        def test_alone(world):
            pass  # barrier

        @pytest.mark.ranks(2, devices=["cpu"])
        def test_stray(world):
            dist.barrier()
            if world.rank: dist.barrier()
            assert dist.get_rank() == world.rank
    """
    write("test_a.py", source)
    commit_all()
    mended = source.replace("pass  # barrier", "dist.barrier()")
    write("test_a.py", mended.replace("if world.rank: dist.barrier()", ""))
    said = rankwise("verify", "--base", "HEAD", "--strict")
    assert [row["verdict"] for row in said["tests"]] == ["fixed", "fixed"], said.words
    assert said.words.splitlines()[-1].startswith("rankwise: checked 4 ranks, 4 communication calls")
    assert said["checked"]["not_checked"] == ["device races (not visible on cpu)"]


def outcomes(statuses):
    """`a=failed b[1]=passed`; `file=error` is the whole file, and brackets hold a subtest."""
    pairs = (word.split("=") for word in statuses.split())
    named = ((name.partition("["), status) for name, status in pairs)
    return [
        Outcome(
            test="t.py" if name == "file" else f"t.py::{name}",
            subtest=bracket + rest,
            status=status,
            message="x",
        )
        for (name, bracket, rest), status in named
    ]


@pytest.mark.parametrize(
    ("before", "mixed", "after", "verdict"),
    [
        ("a=xfailed", "", "a=passed", "fixed"),
        ("a=xfailed", "", "a=xpassed", "fixed"),
        ("a=failed", "", "a=xpassed", "hidden"),
        ("file=error", "", "a=passed", "fixed"),
        ("a=failed b=xfailed c=skipped", "", "a=passed b=xfailed c=skipped", "fixed"),
        ("a=passed", "a=failed", "a=passed", "fixed"),
        ("a=skipped", "a=failed", "a=passed", "fixed"),
        ("a=passed", "file=error", "a=passed", "not reproduced"),
        ("a=skipped", "", "a=skipped", "not reproduced"),
        ("a=xfailed", "", "a=xfailed", "not fixed"),
        ("a=failed", "", "a=failed a=passed", "not fixed"),
        ("a=failed b=failed", "", "a=passed b=failed", "not fixed"),
        ("a=failed", "", "file=error", "not fixed"),
        ("a=failed", "", "a=skipped", "hidden"),
        ("a=failed", "", "file=skipped", "hidden"),
        ("file=error", "", "file=skipped", "hidden"),
        ("file=error b=failed", "", "b=passed", "fixed"),
        ("a=failed b=passed", "", "a=passed", "hidden"),
        ("a[1]=failed a=passed", "", "a[1]=skipped a=passed", "hidden"),
        ("a[1]=failed a=failed", "", "a[2]=passed a=passed", "hidden"),
        ("a=failed b=passed", "", "a=passed b=failed", "regressed"),
        ("a=failed b=passed", "b=failed", "a=passed b=failed", "regressed"),
        ("a=failed b=passed", "", "file=error", "regressed"),
    ],
)
def test_verdicts(before, mixed, after, verdict):
    assert verdict_of(compare(outcomes(before), outcomes(mixed), outcomes(after))) == verdict


@pytest.mark.parametrize(
    ("device", "size", "verdict"), [("xpu", 2, "fixed"), ("cpu", 2, "hidden"), ("xpu", 1, "hidden")]
)
def test_moving_a_test_away_from_its_failure_hides_it(device, size, verdict):
    ranks = (RankOutcome(0, "passed"), RankOutcome(1, "passed"))
    before = Outcome(test="t.py::a", status="failed", device="xpu", ranks=ranks)
    after = Outcome(test="t.py::a", status="passed", device=device, ranks=ranks[:size])
    assert verdict_of(compare([before], [], [after])) == verdict
