"""Another task, run while its tensors are recorded for a comparison."""

import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from rankwise.compare.capture import draws
from rankwise.compare.capture.observer import Observer, Weights
from rankwise.compare.recording import RunConditions
from rankwise.session.job import Task

if TYPE_CHECKING:
    from rankwise.session.rank.lifecycle import Rank


@dataclass(frozen=True)
class ObservedTask:
    task: Task
    conditions: RunConditions
    folder: str = ""
    """Each rank leaves its recording there, in a file named by its number."""
    jitter_seed: int | None = None
    weights: dict[str, Weights] = field(default_factory=dict)

    def prepare(self, rank: "Rank") -> None:
        self.task.prepare(rank)

    def run(self, rank: "Rank") -> None:
        observer = Observer(
            rank.world.rank,
            self.conditions,
            jitter_seed=self.jitter_seed,
            weights=self.weights,
            after_each_step=self._note_steps if rank.world.rank == 0 else lambda _steps: None,
            # A test must reach its assertions.
            after_last_step=sys.exit if rank.job.is_script else lambda: None,
        )
        draws.seed(rank.world.rank, has_run_user_code=not rank.job.is_script)
        with observer.observing():
            self.task.run(rank)
        # A repeat is disturbed on purpose, which may be enough to fail a test's own assertion.
        if not rank.has_concluded or self.jitter_seed is not None:
            Path(self.folder, str(rank.world.rank)).write_bytes(msgspec.msgpack.encode(observer.finish()))

    def steps_so_far(self) -> int:
        """For the process that waits for the ranks."""
        return len(list(Path(self.folder).glob("step-*")))

    def _note_steps(self, steps: int) -> None:
        Path(self.folder, f"step-{steps}").touch()
