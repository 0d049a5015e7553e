"""The empty folder that each job's ranks share."""

import contextlib
import shutil
import tempfile
from pathlib import Path


class JobFolders:
    """For jobs that follow each other. The disk's slow work is left for `tidy`, when the ranks are busy."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._current: Path | None = None
        self._spare: Path | None = None
        self._used: Path | None = None

    def next(self) -> Path:
        """The last job's folder is gone from its place when this returns."""
        if self._current is not None:
            self._used = self._current
            with contextlib.suppress(OSError):  # Its job may have removed it.
                self._used = self._current.rename(f"{self._current}.used")
        self._current, self._spare = self._spare or self._make(), None
        return self._current

    def tidy(self, *, expects_more: bool) -> None:
        _remove(self._used)
        self._used = None
        if expects_more:
            with contextlib.suppress(OSError):  # This job has begun. The next one will try again.
                self._spare = self._make()

    def close(self) -> None:
        for folder in (self._used, self._current, self._spare):
            _remove(folder)

    def _make(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._scratch))


def _remove(folder: Path | None) -> None:
    if folder is None:
        return
    try:
        folder.rmdir()  # Most stay empty, and this is quicker.
    except OSError:
        shutil.rmtree(folder, ignore_errors=True)
