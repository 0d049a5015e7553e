"""A program as a job's task: it starts and ends as it would under torchrun."""

import gc
import pdb
import sys
import types
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from rankwise._torch.comm.groups import keep_groups_until_exit
from rankwise.launch.process import shutdown
from rankwise.launch.process.program import Program

if TYPE_CHECKING:
    from rankwise.session.rank.lifecycle import Rank


@dataclass(frozen=True)
class ScriptTask:
    program: Program

    def prepare(self, rank: "Rank") -> None:
        rank.uplink.read_from_terminal()
        debug_on_terminal(rank)

    def run(self, rank: "Rank") -> None:
        try:
            self.program.run()
        except BaseException as error:
            _conclude(rank, error)
        else:
            _conclude(rank, None)
        shutdown.join_threads()
        shutdown.run_exit_handlers()
        rank.end_instruments()
        _finalize_main()


def _conclude(rank: "Rank", error: BaseException | None) -> None:
    if rank.is_forked_child():
        shutdown.leave_fork(error, with_handlers=True)
    if isinstance(error, SystemExit):
        if error.code not in (0, None):
            rank.fail(replace(rank.describe(error), message=f"sys.exit({error.code!r})"))
    elif error is not None:
        rank.fail(error)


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
