"""Files as people save them, and trees as Git sees them."""

import codecs
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankwise.lint import Mode, lint_paths
from rankwise.lint.flags import Context
from rankwise.lint.options import RULES, Options
from rankwise.lint.syntax import source
from rankwise.lint.syntax.tree import Tree
from rankwise.lint.weighing.analysis import find_flags
from tests.lint.helpers import CONSTANT, findings, fixed_file, flagged, write
from tests.lint.test_rewrites import REWRITES

BEFORE = "import torch\n\nif é:\n\ty = 'é', x.cuda( )  # é \n\x0c\nz = 1\n"
AFTER = f"import torch\n\n{CONSTANT}\n\nif é:\n\ty = 'é', x.to( DEVICE_TYPE)  # é \n\x0c\nz = 1\n"
DIRTY = "import torch\nx.cuda()\n"

SAVED_AS = {
    "plain": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "mixed": lambda text: text.replace("z = 1\n", "z = 1\r\n").encode(),
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "latin-1": lambda text: f"# -*- coding: latin-1 -*-\n{text}".encode("latin-1"),
    "no last newline": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_every_other_byte_survives(way):
    assert fixed_file(SAVED_AS[way](BEFORE)) == SAVED_AS[way](AFTER)


@settings(max_examples=25)
@given(st.lists(st.sampled_from(sorted(REWRITES)), min_size=2, max_size=8), st.booleans(), st.booleans())
def test_any_mixture_settles_and_keeps_its_comments(snippets, is_crlf, unsafe):
    lines = ["import torch", "import torch.distributed as dist"]
    lines += [f"{snippet}  # comment {number}" for number, snippet in enumerate(snippets)]
    before = "\n".join(lines).replace("\n", "\r\n" if is_crlf else "\n")
    after = fixed_file(before.encode(), unsafe_fixes=unsafe).decode()
    assert after.count("  # comment") == len(snippets)
    assert after.count("\r\n") == (after.count("\n") if is_crlf else 0)


@pytest.mark.parametrize(
    ("data", "line"),
    [
        (b"import torch\nx.cuda(\n", 2),
        (b"import torch\n\n\nx.cuda('\xe9')\n", 4),
        (b"# coding: nonsense\nx.cuda()\n", 1),
        (DIRTY.encode("utf-16"), 1),
        (b"x.cuda(" + b"[" * 5000 + b"]" * 5000 + b")", 1),
        (b"x.cuda()" + b" + 1" * 50_000, 1),
        (b"x.cuda()" + b" + 1" * 1000, 1),
    ],
    ids=["syntax", "encoding", "unknown encoding", "utf-16", "brackets", "long sum", "sum"],
)
def test_a_file_that_does_not_parse_is_reported_and_the_rest_go_on(tmp_path, data, line):
    write(tmp_path, {"a.py": data, "b.py": DIRTY})
    broken, sound = lint_paths([tmp_path], Mode.FIX)
    assert [(each.code, each.locations[0].line) for each in broken.findings] == [("syntax-error", line)]
    assert (tmp_path / "a.py").read_bytes() == data
    assert sound.fixed == 1


def test_syntax_of_a_newer_python_is_read():
    assert flagged("type A[T] = list[T]\nx.cuda()", "hard-coded-device") == ["x.cuda()"]


def test_a_long_chain_of_elif_is_read():
    assert len(findings("if a: x.cuda()\n" + "elif a: pass\n" * 300)) == 1


def test_a_file_past_the_size_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "MAX_SOURCE_BYTES", 10)
    write(tmp_path, {"a.py": DIRTY})
    assert "larger than the limit" in lint_paths([tmp_path])[0].findings[0].message


def test_files_without_a_relevant_word_are_not_parsed(tmp_path):
    write(tmp_path, {"a.py": "import torch\n@wraps\ndef test(:\nclass TestIt:", "b.py": DIRTY})
    assert [(each.parsed, len(each.findings)) for each in lint_paths([tmp_path])] == [(False, 0), (True, 1)]


@pytest.mark.parametrize(
    "text",
    [
        "import torch\nif a:\n    torch.xpu.device(0)",
        "import torch\nif a: torch.xpu.device(0)",
        "import torch\ntorch.distributed.init_process_group(a, b, c, 4)",
        "import torch\ntorch.multiprocessing.start_processes(a, b, 4)",
        "import os\nos.environ[ 'WORLD_SIZE' ] = '2'",
        "class T:\n    def world_size(self): return 2",
        "import torch\n@torch.no_grad(\n)\n# why\nclass Suite(\n    TestCase,\n): ...",
        "from transformers.testing_utils import require_torch_multi_gpu as a\na",
    ],
)
def test_the_skim_misses_nothing_that_a_rule_would_find(text, tmp_path):
    assert find_flags(Context(Tree(text, tmp_path / "a.py"), Options()), RULES)
    assert source.is_relevant(text.encode())


def test_many_files_give_the_same_results_on_every_core(tmp_path):
    write(tmp_path, {f"{number}.py": f"{DIRTY}# {'padding' * 2000}\n" for number in range(6)})
    assert lint_paths([tmp_path]) == [lint_paths([path])[0] for path in sorted(tmp_path.iterdir())]


def test_ignored_files_are_passed_over(tmp_path):
    kept = ["a.py", "deep/keep_gen.py", "deep/top.py"]
    ignored = ["build/a.py", "a_gen.py", "top.py", "deep/local.py", "mine.py", "env/a.py", "vendor/a.py"]
    write(tmp_path, dict.fromkeys([*kept, *ignored, "env/pyvenv.cfg", "notes.txt"], DIRTY))
    write(
        tmp_path,
        {
            ".git/info/exclude": "mine.py",
            ".gitignore": codecs.BOM_UTF8 + b"build/\r\n*_gen.py\r\n/top.py\r\n!\r\n",
            "deep/.gitignore": b"# caf\xe9\nlocal.py\n!keep_gen.py",
            "pyproject.toml": '[tool.rankwise.lint]\nexclude = ["vendor"]',
        },
    )
    (tmp_path / "loop").symlink_to(tmp_path)

    def checked(*names):
        return [
            os.path.relpath(each.path, tmp_path) for each in lint_paths([tmp_path / name for name in names])
        ]

    assert checked(".", "a.py") == kept
    assert checked("deep") == kept[1:]
    assert checked("a_gen.py", "build", "vendor/a.py") == ["a_gen.py", "build/a.py"]


def test_a_fix_replaces_the_file_in_one_step_and_keeps_its_mode(tmp_path):
    write(tmp_path, {"a.py": DIRTY})
    path = tmp_path / "a.py"
    path.chmod(0o750)
    with path.open() as old:
        lint_paths([path], Mode.FIX)
        assert old.read() == DIRTY
    assert (path.stat().st_mode & 0o777, os.listdir(tmp_path)) == (0o750, ["a.py"])


@pytest.mark.parametrize(
    ("code", "count"),
    [
        ("x.cuda()  # rankwise: ignore", 0),
        ("x.cuda()  # type: ignore  #Rankwise:Ignore[hidden-tests, HARD_CODED_DEVICE] why", 0),
        ("x.cuda()  # rankwise: ignore[hidden-tests]", 1),
        ("x.cuda()  # noqa", 0),
        ("x.cuda()  # noqa: E501", 1),
        ("x.cuda()  # noqa: E501, hard-coded-device", 0),
        ("f(\n    x.cuda(),\n)  # rankwise: ignore", 0),
        ("# rankwise: ignore-file[hard-coded-device]\nx.cuda()", 0),
        ("x.cuda(), '# rankwise: ignore'", 1),
        ("x.cuda()  # rankwise: ignore\ny.cuda()", 1),
    ],
)
def test_suppression_comments(code, count):
    assert len(findings(code)) == count
