"""Runs the watchers of one set of ranks, and keeps one that crashes from harming the run."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from rankwise.instruments.catalogue import CHECKERS
from rankwise.instruments.evidence import left_out
from rankwise.instruments.host import crash_finding
from rankwise.instruments.scope import Scope
from rankwise.records.checked import Checked
from rankwise.records.finding import Finding
from rankwise.records.instrument import Watcher
from rankwise.records.run import Attachment

Value = TypeVar("Value")


class Watchers:
    def __init__(self, scope: Scope) -> None:
        self._watchers: dict[int, Watcher] = {}
        self._crashes: list[Finding] = []
        self._ended: set[int] = set()
        self._scope = scope
        self._crashed: set[int] = set()
        for checker in CHECKERS:
            with self._guard(checker.number):
                if (watcher := checker.watcher(scope)) is not None:
                    self._watchers[checker.number] = watcher

    def __bool__(self) -> bool:
        return bool(self._watchers)

    def receive(self, rank: int, frames: Sequence[bytes]) -> None:
        if rank in self._ended:
            return
        events: defaultdict[int, list[bytes]] = defaultdict(list)
        for frame in frames:
            events[frame[0]].append(frame[1:])
        for number in events:
            if b"" in events[number]:  # Its instrument has crashed.
                self._switch_off(number)
            elif number in self._watchers:
                with self._guard(number):
                    self._watchers[number].receive(rank, events[number])

    def give_up(self) -> None:
        self._watchers.clear()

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
        return any(self._ask(lambda watcher: watcher.leaked())) or bool(self._crashed)

    def attachments(self) -> list[Attachment]:
        return [item for items in self._ask(lambda watcher: watcher.attachments()) for item in items]

    def checked(self) -> Checked:
        """What was looked at, and what was not. Those of several worlds can be added."""
        counts = sum(self._ask(lambda watcher: watcher.checked()), Checked(ranks=self._scope.size))
        crashed = [f"{checker.name} (crashed)" for checker in CHECKERS if checker.number in self._crashed]
        return counts + Checked(not_checked=tuple(crashed)) + left_out(self._scope)

    def _ask(self, question: Callable[[Watcher], Value]) -> list[Value]:
        answers = []
        for number, watcher in list(self._watchers.items()):
            with self._guard(number):
                answers.append(question(watcher))
        return answers

    def _switch_off(self, number: int) -> None:
        self._watchers.pop(number, None)
        self._crashed.add(number)

    @contextlib.contextmanager
    def _guard(self, number: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._switch_off(number)
            name = next(checker.name for checker in CHECKERS if checker.number == number)
            self._crashes.append(crash_finding(name, error))
