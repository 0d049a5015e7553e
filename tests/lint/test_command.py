"""`rankwise lint` as people call it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from rankwise.cli import main
from tests.lint.helpers import write

TRAIN = 'import torch\nx = y.cuda()\ntorch.distributed.init_process_group("nccl")\n'


@pytest.fixture
def lint(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, {".git/HEAD": "", "train.py": TRAIN})

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(["lint", *arguments])
        return stop.value.code, *capsys.readouterr()

    return run


def codes(lint, *arguments):
    return [each["code"] for each in json.loads(lint("--json", "-", *arguments)[1])["findings"]]


def test_check_then_fix(lint):
    status, out, _ = lint()
    assert status == 1
    assert out.startswith("train.py:2:7: error[hard-coded-device]: [*] `.cuda()` moves to CUDA only\n")
    assert Path("train.py").read_text() == TRAIN
    assert lint("--fix") == (0, "Fixed 2 findings in 1 file. Checked 1 file: nothing left.\n", "")
    assert lint()[0] == 0


def test_findings_that_are_left_have_their_new_lines(lint):
    write(Path(), {"train.py": f"{TRAIN}torch.cuda.CUDAGraph()\n"})
    status, out, _ = lint("--fix")
    line = Path("train.py").read_text().splitlines().index("torch.cuda.CUDAGraph()") + 1
    assert (status, out.partition(" ")[0]) == (1, f"train.py:{line}:1:")


def test_warnings_alone_pass(lint):
    write(Path(), {"train.py": "import torch\ntorch.multiprocessing.spawn(f, nprocs=2)"})
    assert lint()[0] == 0
    assert codes(lint) == ["hard-coded-world-size"]


@pytest.mark.parametrize("text", [TRAIN, TRAIN.replace("\n", "\r\n"), TRAIN.rstrip()])
def test_the_diff_is_a_patch_that_equals_the_fix(lint, text):
    write(Path(), {"train.py": text.encode(), "copy.py": text.encode()})
    status, patch, _ = lint("--diff", "train.py")
    assert (status, Path("train.py").read_bytes()) == (1, text.encode())
    subprocess.run(["git", "apply", "-p0", "-"], input=patch.encode(), check=True, capture_output=True)
    lint("--fix", "copy.py")
    assert Path("train.py").read_bytes() == Path("copy.py").read_bytes()


def test_selection(lint):
    assert codes(lint, "--select", "hard-coded-backend,hidden-tests") == ["hard-coded-backend"]
    assert codes(lint, "--ignore", "Hard_Coded_Backend") == ["hard-coded-device"]
    write(Path(), {"pyproject.toml": '[tool.rankwise.lint]\nignore = ["hard-coded-device"]'})
    assert codes(lint) == ["hard-coded-backend"]
    assert codes(lint, "--ignore", "hard-coded-backend") == []
    assert codes(lint, "--select", "hard-coded-device") == ["hard-coded-device"]


def test_per_file_ignores(lint):
    table = '[tool.rankwise.lint.per-file-ignores]\n"kernels/*" = ["all"]\n"train.py" = ["hard-coded-device"]'
    write(Path(), {"pyproject.toml": table, "kernels/a.py": TRAIN})
    assert codes(lint) == ["hard-coded-backend"]


@pytest.mark.parametrize(
    ("arguments", "table", "cause"),
    [
        (["missing.py"], "", "missing.py does not exist"),
        (["--fix", "--diff"], "", "not both"),
        (["--select", "hard-coded-devise"], "", "did you mean 'hard-coded-device'"),
        (["--select", ""], "", "no code to check"),
        ([], "selct = []", "did you mean 'select'"),
        ([], 'min-torch = "new"', "`min-torch` must be a release"),
        ([], "min-torch = 2.10", "Expected `str`"),
        ([], 'device = "a if b else c"', "`device` must be a name"),
        ([], 'device = "a"\ndevice-import = "from b import c"', "`device-import` must be one import"),
    ],
)
def test_wrong_usage_gets_one_line(lint, arguments, table, cause):
    write(Path(), {"pyproject.toml": f"[tool.rankwise.lint]\n{table}"})
    status, out, err = lint(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def test_github_output_keeps_a_files_name_as_text(lint):
    write(Path(), {"a,b\n::error.py": TRAIN})
    first = lint("--output-format", "github")[1].splitlines()[0]
    assert first.startswith(
        "::error title=rankwise (hard-coded-device),file=a%2Cb%0A%3A%3Aerror.py,line=2,col=7::"
    )


def test_sarif_output(lint):
    [run] = json.loads(lint("--output-format", "sarif")[1])["runs"]
    result = run["results"][0]
    assert result["ruleId"] in [rule["id"] for rule in run["tool"]["driver"]["rules"]]
    assert result["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": "train.py"},
        "region": {"startLine": 2, "startColumn": 7},
    }


def test_a_terminal_gets_a_progress_bar_and_torch_is_never_loaded(tmp_path):
    pexpect = pytest.importorskip("pexpect")
    write(tmp_path, {f"{number}.py": TRAIN for number in range(25)})
    program = "import sys; sys.modules['torch'] = None; from rankwise.cli import main; main(['lint'])"
    child = pexpect.spawn(
        sys.executable, ["-c", program], cwd=str(tmp_path), timeout=120, env={"TERM": "xterm"}
    )
    screen = child.read().decode()
    assert "Checking" in screen
    assert "Checked 25 files: 50 errors" in screen
