"""A process's ancestors and descendants, also those in another session."""

import contextlib
import ctypes
import os
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Collection, Iterable

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_KILL_SECONDS = 10
_STAT_BYTES = 4096

_libc = ctypes.CDLL(None)


def adopt_orphans() -> None:
    """Descendants whose parents die become this process's children, and so cannot slip away."""
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def end_with_parent() -> None:
    if sys.platform == "linux":
        _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def ancestors(pid: int) -> tuple[int, ...]:
    found = []
    while pid := _parent_of(pid):
        found.append(pid)
    return tuple(found)


def descendants(roots: Iterable[int], *, sparing: Collection[int] = ()) -> list[int]:
    """The living ones, without `sparing` and what descends from those."""
    children = defaultdict(list)
    for name in os.listdir("/proc"):
        if name.isdecimal() and int(name) not in sparing:
            children[_parent_of(int(name))].append(int(name))
    found = [child for root in roots for child in children.pop(root, ())]
    for pid in found:
        found += children.pop(pid, ())
    return found


def end_descendants(*, sparing: Collection[int] = ()) -> None:
    """For a process that adopts orphans. It looks again, since one may have forked meanwhile."""
    deadline = time.monotonic() + _KILL_SECONDS
    while (living := descendants([os.getpid()], sparing=sparing)) and time.monotonic() < deadline:
        for pid in living:
            send_signal(pid, signal.SIGKILL)
        time.sleep(0.005)


def send_signal(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def _parent_of(pid: int) -> int:
    """0 for a process that has ended, and for the first of all."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            state, parent, _ = file.read(_STAT_BYTES).rpartition(b")")[2].split(maxsplit=2)
    except (OSError, ValueError):
        return 0
    return 0 if state == b"Z" else int(parent)
