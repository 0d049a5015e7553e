"""Runs the watchers of a job, and keeps one that crashes from harming the run."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from rankwise.records.finding import Finding
from rankwise.records.instrument import Watcher
from rankwise.records.run import Attachment
from rankwise.session.instruments import parts
from rankwise.session.job import Job
from rankwise.session.probe import crash_finding

Value = TypeVar("Value")


class Watchers:
    def __init__(self, job: Job) -> None:
        self._watchers: dict[int, Watcher] = {}
        self._crashes: list[Finding] = []
        self._ended: set[int] = set()
        self._lost_track = False
        for index, part in enumerate(parts().values()):
            with self._guard(index):
                if hasattr(part, "watcher") and (watcher := part.watcher(job)) is not None:
                    self._watchers[index] = watcher

    def __bool__(self) -> bool:
        return bool(self._watchers)

    def receive(self, rank: int, frames: Sequence[bytes]) -> None:
        if rank in self._ended:
            return
        events: defaultdict[int, list[bytes]] = defaultdict(list)
        for frame in frames:
            events[frame[0]].append(frame[1:])
        for index in events.keys() & self._watchers.keys():
            if b"" in events[index]:  # Its instrument has crashed.
                self._switch_off(index)
                continue
            with self._guard(index):
                self._watchers[index].receive(rank, events[index])

    def rank_ended(self, rank: int, *, cleanly: bool) -> None:
        if rank not in self._ended:
            self._ended.add(rank)
            self._ask(lambda watcher: watcher.rank_ended(rank, cleanly=cleanly))

    def poll(self, now: float) -> list[Finding]:
        findings = [finding for found in self._ask(lambda watcher: watcher.poll(now)) for finding in found]
        crashes, self._crashes = self._crashes, []
        return findings + crashes

    def stranded(self) -> frozenset[int]:
        return frozenset().union(*self._ask(lambda watcher: watcher.stranded()))

    def leaked(self) -> bool:
        return any(self._ask(lambda watcher: watcher.leaked())) or self._lost_track

    def attachments(self) -> list[Attachment]:
        return [item for items in self._ask(lambda watcher: watcher.attachments()) for item in items]

    def _ask(self, question: Callable[[Watcher], Value]) -> list[Value]:
        answers = []
        for index, watcher in list(self._watchers.items()):
            with self._guard(index):
                answers.append(question(watcher))
        return answers

    def _switch_off(self, index: int) -> None:
        self._watchers.pop(index, None)
        self._lost_track = True

    @contextlib.contextmanager
    def _guard(self, index: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._switch_off(index)
            self._crashes.append(crash_finding(list(parts())[index], error))
