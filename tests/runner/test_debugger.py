import sys

import pexpect
import pytest

from tests.runner.suite import pytest_command, write_suite
from tests.support import outside_environment

SOURCE = """
import time

@pytest.mark.ranks(2, timeout=2)
def test_breakpoint():
    secret = 100 + int(os.environ["RANK"])
    breakpoint()
    print("went on")

@pytest.mark.ranks(2)
def test_failure(world):
    secret = 200 + world.rank
    assert world.rank == 0
    meet()

if __name__ == "__main__":
    test_breakpoint()
"""


def start(folder, command):
    write_suite(folder, SOURCE)
    return pexpect.spawn(command[0], command[1:], cwd=folder, env=outside_environment(), timeout=120)


def ask_for_secret(terminal):
    terminal.expect(r"Debugging rank (\d) of 2")
    rank = int(terminal.match.group(1))
    terminal.expect_exact("(Pdb)")
    terminal.sendline("p 'is', secret")
    terminal.expect(r"'is', (\d+)\)")
    return rank, int(terminal.match.group(1))


def exit_status(terminal):
    terminal.expect(pexpect.EOF)
    terminal.close()
    return terminal.exitstatus


@pytest.mark.parametrize(
    "command",
    [
        pytest_command("-k", "breakpoint"),
        [sys.executable, "-m", "rankwise", "run", "--device=cpu", "test_it.py"],
    ],
    ids=["pytest", "run"],
)
def test_breakpoint_opens_in_each_rank_in_turn_and_stops_the_clock(tmp_path, command):
    terminal = start(tmp_path, command)
    answers = set()
    for _ in range(2):
        answers.add(ask_for_secret(terminal))
        terminal.sendline("!time.sleep(1.2)")
        terminal.sendline("continue")
    assert answers == {(0, 100), (1, 101)}
    assert exit_status(terminal) == 0


def test_pdb_opens_only_in_the_rank_that_failed(tmp_path):
    terminal = start(tmp_path, pytest_command("-k", "failure", "--pdb"))
    assert ask_for_secret(terminal) == (1, 201)
    terminal.sendline("continue")
    assert exit_status(terminal) == 1
    assert b"(Pdb)" not in terminal.before.partition(b"continue")[2]
