"""Chooses the ranks that a dry run runs, from what those before them did."""

from collections import deque
from collections.abc import Iterable

from rankwise.dry.analysis.calls import CallLog
from rankwise.dry.plan import DryRun

_MOST_REPRESENTATIVES = 64


class RankChoice:
    """The representatives are the first and the last rank, the last member of each group that the first uses,
    and whoever these send to or receive from, which is one rank for each stage of a pipeline.
    """

    def __init__(self, plan: DryRun, size: int) -> None:
        self.chosen: set[int] = set()
        self.waiting: deque[int] = deque()
        """Those that have yet to start."""
        self._picks_representatives = plan.ranks is None
        self._add(range(size) if plan.ranks == "all" else plan.ranks or (0, size - 1))

    def learn(self, rank: int, log: CallLog) -> None:
        if not self._picks_representatives:
            return
        if rank == 0:
            self._add_while_few(members[-1] for _, members in log.groups.values())
        self._add_while_few(sorted(log.peers))

    def take(self, rank: int) -> None:
        """It is about to start, whether or not it is its turn."""
        if rank in self.chosen:
            self.waiting.remove(rank)
        self.chosen.add(rank)

    def _add_while_few(self, ranks: Iterable[int]) -> None:
        self._add(rank for rank in ranks if len(self.chosen) < _MOST_REPRESENTATIVES)

    def _add(self, ranks: Iterable[int]) -> None:
        for rank in ranks:
            if rank not in self.chosen:
                self.chosen.add(rank)
                self.waiting.append(rank)
