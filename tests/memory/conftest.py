import json
from typing import NamedTuple

import pytest

from rankwise.cli import main


class Ran(NamedTuple):
    status: int
    out: str
    err: str
    document: dict | None

    @property
    def codes(self):
        return [finding["code"] for finding in self.document["findings"]]


@pytest.fixture
def memory_command(capsys, tmp_path):
    """Runs `rankwise memory` in this process."""

    def run(*arguments):
        target = tmp_path / "result.json"
        target.unlink(missing_ok=True)
        with pytest.raises(SystemExit) as stopped:
            main(["memory", *map(str, arguments), "--json", str(target)])
        document = json.loads(target.read_text()) if target.exists() else None
        return Ran(stopped.value.code, *capsys.readouterr(), document)

    return run
