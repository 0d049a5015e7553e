"""Forks, and whether a fork of this process would be whole."""

import contextlib
import os
import sys
import threading
import time
import warnings
from collections.abc import Set
from pathlib import Path

_THREAD_EXIT_SECONDS = 0.1
# jemalloc, which pyarrow brings, takes its locks around a fork and does without this thread in the child.
_FORK_AWARE_THREADS = ("jemalloc_bg_thd",)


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


def foreign_threads(harmless: Set[int]) -> list[str] | None:
    """The names of the threads that a fork would lose, or None if the system cannot tell.

    Ask just after a fork: pools that are safe to fork, such as OpenBLAS's, have then ended their threads.
    """
    deadline = time.monotonic() + _THREAD_EXIT_SECONDS
    while True:
        try:
            tasks = _task_names()
        except OSError:
            return None
        surplus = len(tasks) - len((python_threads() & harmless) | _own_threads())
        if surplus <= 0:
            return []
        if time.monotonic() > deadline:
            break
        time.sleep(0.005)
    for thread in threading.enumerate():
        if thread.ident in harmless:
            tasks.pop(thread.native_id or 0, None)
        elif thread.native_id in tasks:
            tasks[thread.native_id] = thread.name
    return list(tasks.values())


def _own_threads() -> set[int]:
    """Those that Rankwise started without `threading`, to watch this process. A fork does without them."""
    own = set()
    for ident, frame in sys._current_frames().items():
        while frame.f_back is not None:
            frame = frame.f_back
        is_ours = frame.f_globals.get("__name__", "").startswith("rankwise.")
        if is_ours and ident != threading.main_thread().ident:
            own.add(ident)
    return own


def _task_names() -> dict[int, str]:
    """Each thread's name by its number in the kernel, without those that mind forks by themselves."""
    names = {}
    for number in os.listdir("/proc/self/task"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            name = Path("/proc/self/task", number, "comm").read_text(errors="replace").strip()
            if name not in _FORK_AWARE_THREADS:
                names[int(number)] = name
    return names
