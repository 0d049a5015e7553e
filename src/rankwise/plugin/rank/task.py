"""One test as a job's task: how a rank comes by the test's item, and runs it."""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import pytest

from rankwise.plugin import internals
from rankwise.plugin.coverage_data import CoverageSettings, measuring
from rankwise.plugin.rank.protocol import EXIT, RankSession
from rankwise.plugin.rank.recollect import Invocation
from rankwise.plugin.variants import VARIANT

if TYPE_CHECKING:
    from rankwise.session.rank.lifecycle import Rank

__all__ = ["EXIT", "RandomState", "TestTask", "adopt_session", "inherited_by_forks"]

_WORDS_IN_STATE = 624
_MOST_REFILLS_ON_IMPORT = 64


class _Inheritance(NamedTuple):
    """What a template that is a fork of pytest hands to its ranks."""

    session: Callable[[], RankSession]
    """The first call makes it, and takes pytest over."""
    random_state: object


_inherited: _Inheritance | None = None
_session: RankSession | None = None


class RandomState:
    """Python reseeds `random` in every fork, which would undo a `random.seed` at the top of a test module."""

    def __init__(self) -> None:
        self._unseeded = random.getstate()

    def if_seeded_since(self) -> object:
        state = random.getstate()
        replay = random.Random()
        replay.setstate(self._unseeded)
        for _ in range(_MOST_REFILLS_ON_IMPORT):
            if replay.getstate()[1][:-1] == state[1][:-1]:
                return None
            replay.getrandbits(32 * _WORDS_IN_STATE)
        return state


@contextlib.contextmanager
def inherited_by_forks(session: pytest.Session, random_state: RandomState) -> Iterator[None]:
    global _inherited, _session
    outer = _session
    adopt = functools.cache(lambda: RankSession(session))
    _inherited, _session = _Inheritance(adopt, random_state.if_seeded_since()), None
    try:
        yield
    finally:
        _inherited, _session = None, outer


def adopt_session() -> None:
    """Runs in a template that is a fork of pytest, so that its ranks need not each do this."""
    assert _inherited is not None
    _inherited.session()


@dataclass
class TestTask:
    __test__ = False

    key: str
    path: Path
    next_key: str | None
    """Set when these ranks run that test next, so that fixtures of wide scope can stay."""
    base_temp: Path | None
    invocation: Invocation
    coverage: CoverageSettings | None

    @classmethod
    def of(
        cls, item: pytest.Item, next_item: pytest.Item | None, coverage: CoverageSettings | None
    ) -> "TestTask":
        uses_temp = "tmp_path_factory" in getattr(item, "fixturenames", ())
        return cls(
            item.stash[VARIANT].key,
            item.path,
            next_item.stash[VARIANT].key if next_item is not None else None,
            internals.base_temp(item.config) if uses_temp else None,
            Invocation.of(item.config),
            coverage,
        )

    def prepare(self, rank: "Rank") -> None:
        global _session
        if _session is None:
            _session = self._open_session(rank)
            _session.enter(rank)
        _session.collect(self.key, self.path)

    def run(self, rank: "Rank") -> None:
        assert _session is not None
        folder = (self.base_temp or rank.scratch) / f"rank{rank.world.rank}"
        folder.mkdir(exist_ok=True)
        with measuring(self.coverage, rank):
            _session.run(rank, self.key, self.next_key, folder)

    def _open_session(self, rank: "Rank") -> RankSession:
        if _inherited is None:
            return RankSession(self.invocation.start_session(rank))
        if isinstance(_inherited.random_state, tuple):
            random.setstate(_inherited.random_state)
        return _inherited.session()
