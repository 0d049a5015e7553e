"""Nothing outlives a run, however it is ended."""

import os
import signal
import subprocess
import sys

import pytest

from tests.runner.suite import pytest_command, write_suite
from tests.support import is_running, outside_environment, wait_until

SOURCE = """
import subprocess

@pytest.mark.ranks(2)
def test_waits():
    child = subprocess.Popen(["sleep", "300"])
    with open("pids", "a") as file:
        print(os.getpid(), os.getppid(), child.pid, file=file)
    time.sleep(300)

if __name__ == "__main__":
    test_waits()
"""

COMMANDS = {
    "pytest": pytest_command(),
    "run": [sys.executable, "-m", "rankwise", "run", "--device", "cpu", "test_it.py"],
}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
@pytest.mark.parametrize("command", COMMANDS)
def test_no_process_or_file_is_left(tmp_path, command, number):
    write_suite(tmp_path, SOURCE)
    temporary, pids = tmp_path / "tmp", tmp_path / "pids"
    temporary.mkdir()
    parent = subprocess.Popen(
        COMMANDS[command],
        cwd=tmp_path,
        env={**outside_environment(), "TMPDIR": str(temporary)},
        stdout=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        wait_until(lambda: pids.exists() and len(pids.read_text().split()) == 6)
    finally:
        os.killpg(parent.pid, number)
    assert parent.wait(60) != 0
    wait_until(lambda: not any(map(is_running, pids.read_text().split())))
    assert list(temporary.iterdir()) == []
