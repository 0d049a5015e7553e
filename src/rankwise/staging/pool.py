"""Hands out arenas that nothing refers to, and bounds how many there are."""

import gc
import logging
import mmap
import os
import threading
import time
from collections.abc import Callable

from rankwise.staging.arena import Arena, Lease
from rankwise.staging.errors import StagingError

_POLL_SECONDS = 0.005
_QUIET_SECONDS = 10.0

_logger = logging.getLogger("rankwise.staging")


class Pool:
    def __init__(self, allocate: Callable[[int], Arena], limit: int, timeout: float) -> None:
        self._allocate = allocate
        self._limit = limit
        self._timeout = timeout
        self._arenas: list[Arena] = []
        self._lock = threading.Lock()
        self._owner = os.getpid()

    def lend(self, size: int) -> Lease:
        if self._owner != os.getpid():  # After a fork, the parent goes on using the shared arenas.
            self._arenas, self._lock, self._owner = [], threading.Lock(), os.getpid()
        with self._lock:
            self._give_up_inherited()
            if not self._free():
                self._make_room()
            return (self._best_fit(size) or self._replace_free(size)).lend()

    def clear(self) -> None:
        self._arenas = []

    def _free(self) -> list[Arena]:
        idle = [arena for arena in self._arenas if not arena.is_used_here()]
        return [arena for arena in idle if not (arena.is_used_elsewhere() or arena.is_inherited())]

    def _give_up_inherited(self) -> None:
        """A forked child may be a writer, or a worker that never ends, so none is waited for."""
        self._drop([arena for arena in self._arenas if not arena.is_used_here() and arena.is_inherited()])

    def _best_fit(self, size: int) -> Arena | None:
        # An empty storage at the very end must still point into the arena.
        return min((arena for arena in self._free() if arena.size > size), key=lambda a: a.size, default=None)

    def _replace_free(self, size: int) -> Arena:
        self._drop(self._free())
        headroom = size // 256  # A state that grows by a few bytes each step keeps its arena.
        arena = self._allocate(((size + headroom) // mmap.PAGESIZE + 1) * mmap.PAGESIZE)
        self._arenas.append(arena)
        return arena

    def _drop(self, arenas: list[Arena]) -> None:
        self._arenas = [arena for arena in self._arenas if arena not in arenas]

    def _has_room(self) -> bool:
        # Torch's checkpoint process keeps the last copy that it wrote until it gets the next.
        spare = any(not arena.is_used_here() for arena in self._arenas)
        return bool(self._free()) or len(self._arenas) < self._limit + spare

    def _collect(self) -> None:
        """A finished `dcp.save` leaves the copy in a reference cycle."""
        for generation in (1, 2):
            if not self._free() and any(arena.is_used_here() for arena in self._arenas):
                gc.collect(generation)

    def _make_room(self) -> None:
        started = time.monotonic()
        next_collection = started
        has_warned = False
        while True:
            if (now := time.monotonic()) >= next_collection:
                self._collect()
                # Collecting stops the writer's thread too, so leave it most of the time.
                next_collection = now + 5 * (time.monotonic() - now)
            self._give_up_inherited()
            if self._has_room():
                return
            if now - started >= self._timeout or self._is_hopeless():
                raise StagingError(
                    f"{self._situation()}. Wait for a save to end, drop what refers to an earlier copy "
                    "(the future of a failed save does), or raise max_in_flight"
                )
            if now - started >= _QUIET_SECONDS and not has_warned:
                _logger.warning("%s; waiting for up to %g s", self._situation(), self._timeout)
                has_warned = True
            time.sleep(_POLL_SECONDS)

    def _is_hopeless(self) -> bool:
        """Whether this thread alone could let go of a copy."""
        if threading.active_count() > 1:
            return False
        self._collect()  # The last writer may have ended since the last collection.
        self._give_up_inherited()
        return not self._has_room() and all(arena.is_used_here() for arena in self._arenas)

    def _situation(self) -> str:
        return f"every staged copy is still in use, and max_in_flight={self._limit} allows no more"
