"""Lets several test processes share a machine's devices without ever sharing one."""

import time
from pathlib import Path

from filelock import FileLock, Timeout

_RETRY_SECONDS = 0.05


class Lease:
    """Blocks until `count` of the machine's `total` devices are free. The system frees a dead holder's."""

    def __init__(self, folder: Path, count: int, total: int) -> None:
        self._held: dict[int, FileLock] = {}
        # Only one process gathers at a time, so two cannot each hold half of what both need.
        with FileLock(folder / "gathering.lock"):
            while True:
                for index in range(total):
                    if len(self._held) < count and index not in self._held:
                        self._try(index, FileLock(folder / f"device-{index}.lock"))
                if len(self._held) == count:
                    return
                time.sleep(_RETRY_SECONDS)

    @property
    def indices(self) -> list[int]:
        return sorted(self._held)

    def release(self) -> None:
        while self._held:
            self._held.popitem()[1].release()

    def _try(self, index: int, lock: FileLock) -> None:
        try:
            lock.acquire(blocking=False)
        except Timeout:
            return
        self._held[index] = lock
