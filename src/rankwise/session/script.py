"""Runs a program on ranks, as torchrun would."""

import contextlib
import gc
import pdb
import signal
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from rankwise._torch.groups import keep_groups_until_exit
from rankwise.launch import shutdown
from rankwise.launch.crew import Terminal
from rankwise.launch.forking import python_threads
from rankwise.launch.output import Echo
from rankwise.launch.program import Program
from rankwise.launch.template import Template
from rankwise.records.run import Outcome
from rankwise.session import templates
from rankwise.session.blame import judge
from rankwise.session.job import Job
from rankwise.session.outcomes import to_outcome
from rankwise.session.ranks import Ranks

if TYPE_CHECKING:
    from rankwise.session.rank import Rank

_INTERRUPT_SECONDS = 30


@dataclass(frozen=True)
class ScriptTask:
    program: Program

    def prepare(self, rank: "Rank") -> None:
        rank.uplink.read_from_terminal()
        debug_on_terminal(rank)

    def run(self, rank: "Rank") -> None:
        try:
            self.program.run()
        except SystemExit as request:
            if request.code not in (0, None):
                rank.fail(replace(rank.describe(request), message=f"sys.exit({request.code!r})"))
        except BaseException as error:
            rank.fail(error)
        shutdown.join_threads()
        shutdown.run_exit_handlers()
        rank.end_instruments()
        _finalize_main()


def debug_on_terminal(rank: "Rank") -> None:
    """Make `breakpoint()` talk to the user directly, one rank at a time."""

    class RankDebugger(pdb.Pdb):
        def interaction(self, *arguments: Any) -> None:
            rank.take_terminal()
            try:
                super().interaction(*arguments)
            finally:
                if self.quitting or sys.gettrace() is None:
                    rank.give_back_terminal()

    def set_trace(**_: object) -> None:
        RankDebugger(nosigint=True).set_trace(sys._getframe(1))

    pdb.set_trace = set_trace


def _finalize_main() -> None:
    """Free the program's globals, so that its files are flushed and its `__del__` methods run."""
    shutdown.flush_open_files()
    keep_groups_until_exit()
    sys.modules["__main__"] = types.ModuleType("__main__")
    gc.collect()


def run_script(name: str, job: Job, echo: Echo) -> tuple[Outcome, int | None]:
    """The outcome, and the signal that interrupted the run if one did."""
    try:
        template = templates.fork_template(python_threads())
    except templates.ForkIsUnsafe:
        template = Template.start()
    with contextlib.closing(template):
        templates.prepare(template, job.device)
        with (
            contextlib.closing(Ranks(template, job.size, Terminal())) as ranks,
            _forwarding(ranks) as received,
        ):
            result = ranks.run(job, echo)
    return to_outcome(name, job, result, judge(result)), next(iter(received), None)


@contextlib.contextmanager
def _forwarding(ranks: Ranks) -> Iterator[list[int]]:
    """Pass a first Ctrl-C or SIGTERM on, so that the program can save its work. A second one kills."""
    received: list[int] = []

    def forward(number: int, _frame: object) -> None:
        ranks.signal(signal.SIGKILL if received else number)
        received.append(signal.SIGTERM if number == signal.SIGALRM else number)
        signal.alarm(_INTERRUPT_SECONDS)

    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM)
    heard = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, forward) for number in heard}
    try:
        yield received
    finally:
        signal.alarm(0)
        for number, handler in previous.items():
            signal.signal(number, handler)
