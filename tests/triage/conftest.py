import os

import pytest

from tests.triage.support import ONLY_OUR_PLUGIN


@pytest.fixture(autouse=True)
def _in_an_empty_project(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text("[tool.rankwise]\n[tool.pytest.ini_options]\n")
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("PYTEST_XDIST")]:
        monkeypatch.delenv(name)
    for name, value in ONLY_OUR_PLUGIN.items():
        monkeypatch.setenv(name, value)
