"""`virtual-fusion = false` compiles without writing C++."""

import pytest

from tests.support import outside_environment, run_command

PROGRAM = """
import torch
values = torch.ones(4, device="virtual", requires_grad=True)
torch.compile(lambda given: (given * 3).square().sum())(values).backward()
print(values.grad.tolist())
"""


@pytest.mark.slow
def test_no_kernel_is_written(tmp_path):
    (tmp_path / "pyproject.toml").write_text("[tool.rankwise]\nvirtual-fusion = false\n")
    (tmp_path / "program.py").write_text(PROGRAM)
    environment = outside_environment() | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    ran = run_command("run", "-n", 1, "--device", "virtual", "program.py", cwd=tmp_path, env=environment)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert "[18.0, 18.0, 18.0, 18.0]" in ran.stdout
    generated = [path.read_text() for path in (tmp_path / "cache").glob("*/*.py")]
    assert generated
    assert not [text for text in generated if "launches.run(" in text]
