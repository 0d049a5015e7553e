"""The instruments of a watched process, from one world to the next."""

import contextlib
import dataclasses
import os
from pathlib import Path

from rankwise._torch.comm.worlds import NewWorld
from rankwise.instruments.evidence import NOTHING_CHECKED, OWN_RANKS_ADVICE
from rankwise.instruments.host import Host, Seat
from rankwise.instruments.scope import Scope
from rankwise.records.finding import Finding, locate
from rankwise.session import event_log
from rankwise.session.messages import Failure
from rankwise.session.watched.line import OverseerLine
from rankwise.support.frames import calling_line


class Presence:
    """A process is alone at first. Its calls are matched with those of others once it joins a world."""

    def __init__(self, folder: Path, scope: Scope, jobs_port: int = 0) -> None:
        """`jobs_port` is the store's of the job from whose rank this process descends."""
        self._jobs_port = jobs_port
        rank = _variable("RANK", 0)
        self.line = OverseerLine(folder, rank, _variable("WORLD_SIZE", 1))
        self.host = Host(self.line, Seat(rank, 1, _device_of(scope, rank)))
        self._scope = scope
        self._pid = os.getpid()
        self._has_joined = False
        self._has_failed = False
        self._has_left = False

    @property
    def is_inherited(self) -> bool:
        """This is a fork of the process whose instruments these are, and has not joined a world itself."""
        return os.getpid() != self._pid

    def start(self) -> None:
        self.host.start(dataclasses.replace(self._scope, size=self.host.seat.size))

    def join(self, world: NewWorld) -> None:
        try:
            name = world.agree_on_name()
        except NotImplementedError:
            self.host.report(_nameless_world(self.host.seat.rank))
            return
        seat = Seat(world.rank, world.size, _device_of(self._scope, world.rank))
        # What the instruments have learnt before the first world, such as parameters' names, still holds.
        starts_afresh = self._has_joined or self.is_inherited
        if starts_afresh:
            self._end_instruments()
            self.host = Host(self.line, seat)
        self.host.seat = seat
        self._pid, self._has_joined, self._has_failed, self._has_left = os.getpid(), True, False, False
        self.line.say(event_log.Joined(name, world.rank, world.size))
        if starts_afresh:
            self.start()
        if world.size == 1 and world.port is not None and world.port == self._jobs_port:
            self.host.report(_lone_child())

    def fail(self, failure: Failure | None) -> None:
        """None is for a test that skips."""
        if not self._has_failed and not self._has_left:
            self._has_failed = True
            self.host.mute()
            self.line.say(event_log.Failed(failure or Failure(message="skipped")))

    def leave(self, status: int = 0) -> None:
        if self._has_left or not self.line.is_open:
            return
        self._has_left = True
        self._has_failed = self._has_failed or status != 0
        self._end_instruments()
        self.line.say(event_log.Left(status))

    def _end_instruments(self) -> None:
        """A fork has not done what its instruments have seen, so it has left nothing undone."""
        self.host.end(finished=not self._has_failed and not self.is_inherited)


def _variable(name: str, default: int) -> int:
    with contextlib.suppress(KeyError, ValueError):
        return max(int(os.environ[name]), 0)
    return default


def _device_of(scope: Scope, rank: int) -> str:
    """`LOCAL_RANK` may be left over from an ancestor, so it counts only if `RANK` is right."""
    if scope.device.kind == "cpu":
        return "cpu"
    index = rank % max(scope.device.count, scope.size)
    if _variable("RANK", rank) == rank:
        index = _variable("LOCAL_RANK", index)
    return f"{scope.device.kind}:{index}"


def _nameless_world(rank: int) -> Finding:
    return Finding(
        code="unwatched",
        severity="warning",
        message="the calls of this process group are not matched, because its ranks share no usable store",
        locations=locate(calling_line(), rank),
    )


def _lone_child() -> Finding:
    return Finding(
        code=NOTHING_CHECKED,
        severity="warning",
        message="a child process made a world of one from the torchrun variables that it had inherited",
        hint=f"such children never communicate with each other. {OWN_RANKS_ADVICE}",
        locations=locate(calling_line()),
    )
