"""Which files a dry run has made, and which of them hold made-up tensors. All its ranks share this."""

import contextlib
import hashlib
import os
from pathlib import Path

# By name, since a rank replaces those in `os`.
_unlink, _symlink = os.unlink, os.symlink

_MADE, _MADE_UP, _SIZES, _STAND_INS = "made", "made-up", "sizes", "stand-ins"


class MadeFiles:
    """Each entry is a link to its file, named by a digest of the file's real path."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()

    def open(self) -> None:
        for name in (_MADE, _MADE_UP, _SIZES, _STAND_INS):
            (self._folder / name).mkdir()

    def stand_in(self, path: str) -> str:
        """Where the program's writes to one of the user's files go."""
        return self._entry(_STAND_INS, path)

    def holds(self, path: str) -> bool:
        return path.startswith(os.path.join(self._folder, ""))

    def was_made(self, path: str) -> bool:
        return os.path.lexists(self._entry(_MADE, path))

    def note_made(self, path: str) -> None:
        self._note(_MADE, path)

    def note_made_up(self, path: str) -> None:
        if self.was_made(path):
            self._note(_MADE_UP, path)

    def note_made_up_size(self, size: int) -> None:
        """A checkpoint that was saved into memory is known by its size in whichever file it is put."""
        self._note(_SIZES, str(size))

    def note_moved(self, source: str, target: str) -> None:
        for name in (_MADE, _MADE_UP):
            if os.path.lexists(self._entry(name, source)):
                self._note(name, target)
        self.note_removed(source)

    def note_removed(self, path: str) -> None:
        for name in (_MADE, _MADE_UP):
            with contextlib.suppress(FileNotFoundError):
                _unlink(self._entry(name, path))

    def remove_checkpoints(self) -> list[str]:
        """A later run must not resume from one. In a folder that is new, its companions go too."""
        made, sizes = self._noted(_MADE), self._noted(_SIZES)
        for path in made:
            if os.path.isfile(path) and str(os.lstat(path).st_size) in sizes:
                self.note_made_up(path)
        checkpoints = sorted(self._noted(_MADE_UP))
        links = [path for path in made if os.path.islink(path) and os.path.exists(path)]
        for path in checkpoints:
            folder = Path(path).parent
            is_new = self.was_made(str(folder)) and folder.is_dir()
            for file in list(folder.iterdir()) if is_new else [Path(path)]:
                if self.was_made(str(file)) and not file.is_dir():
                    file.unlink(missing_ok=True)
            if is_new and not any(folder.iterdir()):
                folder.rmdir()
        for link in links:
            if not os.path.exists(link):
                Path(link).unlink(missing_ok=True)
        return checkpoints

    def _noted(self, name: str) -> set[str]:
        return {os.readlink(entry) for entry in (self._folder / name).iterdir()}

    def _note(self, name: str, path: str) -> None:
        with contextlib.suppress(FileExistsError):
            _symlink(path, self._entry(name, path))

    def _entry(self, name: str, path: str) -> str:
        return os.path.join(self._folder, name, hashlib.sha256(os.fsencode(path)).hexdigest())
