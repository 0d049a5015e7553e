"""Forks, and whether a fork of this process would be whole."""

import os
import sys
import time
import warnings
from collections.abc import Set

_THREAD_EXIT_SECONDS = 0.1


def fork() -> int:
    for stream in (sys.stdout, sys.stderr):
        if stream is not None and not stream.closed:
            stream.flush()
    with warnings.catch_warnings():
        # Python warns of any thread at all; `foreign_threads` is the finer test.
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def python_threads() -> frozenset[int]:
    return frozenset(sys._current_frames())


def foreign_threads(harmless: Set[int]) -> int | None:
    """How many threads a fork would lose, or None if the system cannot tell.

    Ask just after a fork: pools that are safe to fork, such as OpenBLAS's, have then ended their threads.
    """
    deadline = time.monotonic() + _THREAD_EXIT_SECONDS
    while True:
        try:
            count = len(os.listdir("/proc/self/task")) - len(python_threads() & harmless)
        except OSError:
            return None
        if count <= 0 or time.monotonic() > deadline:
            return max(count, 0)
        time.sleep(0.005)
