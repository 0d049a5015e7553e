"""Another task, run without data or peers."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import msgspec

from rankwise._torch.dry import peers
from rankwise.dry.capture.observer import DryObserver
from rankwise.dry.plan import DryRun
from rankwise.launch.process import shutdown
from rankwise.records.ignoring import ignore
from rankwise.session.job import Task
from rankwise.virtual import dry

if TYPE_CHECKING:
    from rankwise.session.rank.lifecycle import Rank

STEP_BEGINS = b"\xfe"
"""Published among the checkers' events. No checker has this number."""


def account_file(folder: Path, rank: int) -> Path:
    return folder / f"account-{rank}"


@dataclass
class DryTask:
    task: Task
    plan: DryRun
    folder: Path
    """Shared by the ranks, for their letters, their files and their accounts."""

    def prepare(self, rank: "Rank") -> None:
        self.task.prepare(rank)
        dry.start(self.folder)
        peers.meet_at(rank.environment["MASTER_ADDR"], int(rank.environment["MASTER_PORT"]))

    def run(self, rank: "Rank") -> None:
        self._observer = DryObserver(
            self.plan,
            rank.world.rank,
            rank.job.device.kind,
            self.folder,
            begin_step=functools.partial(rank.uplink.publish, STEP_BEGINS),
            stop=functools.partial(self._stop, rank),
        )
        self.task.run(rank)
        self._give_account(rank)

    def _stop(self, rank: "Rank") -> NoReturn:
        """No more of the program runs: its `finally` blocks would save and destroy as if it had failed."""
        try:
            dry.finish_queued_calls()
            with ignore("unwaited-work"):
                rank.end_instruments()
            self._give_account(rank)
            shutdown.flush_open_files()
        except Exception as error:
            rank.fail(error)
        finally:
            shutdown.leave(0, with_handlers=False)

    def _give_account(self, rank: "Rank") -> None:
        account_file(self.folder, rank.world.rank).write_bytes(
            msgspec.msgpack.encode(self._observer.account())
        )
