"""What a fix takes from the project around a file: its oldest torch, and one name for the device."""

import subprocess
import sys
import types
from pathlib import Path

import pytest

from rankwise.lint import Mode, lint_paths
from rankwise.lint.oldest_torch import declared_torch
from tests.lint.helpers import CONSTANT, findings, fixed, fixed_file, is_left_alone, write

MOVES = "import torch\ndef move(x): return x.cuda()\n"
OLD_TORCH = {"pyproject.toml": '[project]\ndependencies = ["torch>=1.13"]'}


@pytest.mark.parametrize(
    ("name", "text", "oldest"),
    [
        ("pyproject.toml", '[project]\ndependencies = ["torchvision>=0.1", "torch >= 2.4.1, <3"]', (2, 4)),
        ("pyproject.toml", '[tool.poetry.dependencies]\ntorch = "^2.2"', (2, 2)),
        ("pyproject.toml", 'torch = { version = ">=2.5", source = "cpu" }', (2, 5)),
        ("setup.py", "setup(install_requires=['torch>=1.10.0', 'gpytorch>=1.0'])", (1, 10)),
        ("setup.py", b"# coding: latin-1\nauthor = '\xe9'\nneeds = ['torch>2.0']", (2, 0)),
        ("setup.cfg", "[options]\ninstall_requires =\n    torch~=2.6", (2, 6)),
        ("requirements.txt", "\ufeff# torch>=1.0\r\nTorch==2.3.*  # why\r\npytest-torch>=1.0\r\n", (2, 3)),
        ("requirements.txt", "torch\ntorch<3", None),
    ],
)
def test_the_oldest_torch_is_read_from_the_project(tmp_path, name, text, oldest):
    write(tmp_path, {name: text})
    assert declared_torch(tmp_path) == oldest


def test_a_fix_runs_on_the_projects_oldest_torch(monkeypatch):
    program = """
        import torch
        device = "cuda" if torch.cuda.is_available() else "cpu"
        backend = "nccl"
        result = device, backend, torch.cuda.synchronize()
        def move(x): return x.cuda(0)
    """
    after = fixed_file(program, others=OLD_TORCH)
    assert ".cuda" not in after
    assert "get_default_backend_for_device" in after
    # Stands in for torch 1.13, which has neither `accelerator` nor `get_device_module`.
    cuda = types.SimpleNamespace(is_available=lambda: True, synchronize=lambda: "waited")
    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(__version__="1.13.1", cuda=cuda))
    namespace = {}
    exec(after, namespace)
    assert namespace["result"] == ("cuda", "nccl", "waited")


def test_a_fix_with_no_form_for_the_oldest_torch_is_held_back_unless_the_setting_allows_it():
    code = "scaler = torch.cuda.amp.GradScaler()"
    assert is_left_alone(code, others=OLD_TORCH)
    assert "needs torch 2.4" in findings(code, others=OLD_TORCH)[0].hint
    assert fixed(code, others=OLD_TORCH, min_torch="2.9") == "scaler = torch.amp.GradScaler(DEVICE_TYPE)"


def port(root, files, *paths):
    write(root, {".git/HEAD": "", **files})
    targets = [root / path for path in paths] or [root]
    assert not [finding for result in lint_paths(targets, Mode.FIX) for finding in result.findings]
    assert not any(result.fixed for result in lint_paths(targets, Mode.FIX))
    return {str(path.relative_to(root)): path.read_text() for path in root.rglob("*.py")}


def definers(texts):
    return sorted(name for name, text in texts.items() if CONSTANT in text)


LIBRARY = {
    "src/lib/__init__.py": "from lib import a\n",
    "src/lib/a.py": f"from lib.deep import b\n{MOVES}",
    "src/lib/deep/__init__.py": "",
    "src/lib/deep/b.py": MOVES,
    "tests/test_a.py": f"import lib\n{MOVES}",
    "tests/test_b.py": f"from lib import a\n{MOVES}",
}


def test_a_project_gets_one_constant_that_every_file_can_import(tmp_path):
    texts = port(tmp_path, LIBRARY)
    assert definers(texts) == ["src/lib/accelerator_type.py"]
    assert "from ..accelerator_type import DEVICE_TYPE" in texts["src/lib/deep/b.py"]
    program = "import sys; sys.path += ['src', 'tests']; import test_a, test_b; print(test_b.DEVICE_TYPE)"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True).strip()


def test_a_later_run_uses_the_same_constant(tmp_path):
    port(tmp_path, LIBRARY)
    texts = port(tmp_path, {"src/lib/c.py": MOVES}, "src/lib/c.py")
    assert definers(texts) == ["src/lib/accelerator_type.py"]


def test_porting_only_the_tests_adds_nothing_to_the_library(tmp_path):
    assert definers(port(tmp_path, LIBRARY, "tests")) == ["tests/accelerator_type.py"]


@pytest.mark.parametrize(
    "files",
    [
        {"a/one.py": MOVES, "b/two.py": MOVES},
        {"test_a.py": MOVES, "test_b.py": MOVES, "pytest.ini": "[pytest]\naddopts = --import-mode=importlib"},
        {"p/__init__.py": "", "p/a.py": f'{MOVES}__name__ == "__main__"', "p/b.py": f'{MOVES}"__main__"'},
        {"p/__init__.py": "", "p/run.py": f"import tools\n{MOVES}", "p/tools.py": MOVES},
        {"p/__init__.py": "", "p/loose/test_a.py": MOVES, "p/loose/test_b.py": MOVES},
        {"a.py": MOVES, "b.py": MOVES, "accelerator_type.py": "mine = 1"},
        {"tools/a.py": MOVES, "tools/b.py": MOVES, "main.py": "import tools.a\nfrom tools import b"},
    ],
)
def test_files_that_could_not_import_a_shared_constant_define_their_own(tmp_path, files):
    assert definers(port(tmp_path, files)) == sorted(name for name, text in files.items() if MOVES in text)


def test_the_patch_adds_the_module_once_and_writes_nothing(tmp_path, monkeypatch):
    files = {"a.py": MOVES, "b.py": MOVES}
    write(tmp_path / "patched", {".git/HEAD": "", **files})
    monkeypatch.chdir(tmp_path / "patched")
    patch = b"".join(result.diff for result in lint_paths([Path()], Mode.DIFF))
    assert not (tmp_path / "patched/accelerator_type.py").exists()
    subprocess.run(["git", "apply", "-p0", "-"], input=patch, check=True, capture_output=True)
    for name, text in port(tmp_path / "fixed", files).items():
        assert (tmp_path / "patched" / name).read_text() == text


OWN = """
    import torch
    DEVICE = torch.accelerator.current_accelerator().type if torch.accelerator.is_available() else "cpu"
"""


def test_the_projects_own_constant_places_tensors(tmp_path):
    texts = port(tmp_path, {"setting.py": OWN, "a.py": "from setting import DEVICE\n", "b.py": MOVES})
    assert texts["b.py"] == "import torch\nfrom setting import DEVICE\ndef move(x): return x.to(DEVICE)\n"
    assert definers(texts) == []


def test_a_script_that_nobody_imports_lends_no_constant(tmp_path):
    assert definers(port(tmp_path, {"train.py": OWN, "b.py": MOVES})) == ["b.py"]


def test_a_library_does_not_import_from_its_tests(tmp_path):
    files = {"testing.py": OWN, "test_a.py": "from testing import DEVICE\n", "b.py": MOVES}
    assert definers(port(tmp_path, files)) == ["b.py"]


def test_a_device_that_the_file_has_from_a_test_library_is_used_but_not_beside_the_cpu():
    code = 'from transformers.testing_utils import torch_device\nx.cuda()\ndevices = ["cpu", "cuda"]'
    assert fixed(code).endswith('x.to(torch_device)\ndevices = ["cpu", DEVICE_TYPE]')
