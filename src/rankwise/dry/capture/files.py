"""Keeps a dry run from replacing, moving or deleting any file that was there before it.

The program may make new files and append to old ones. What it writes over an old file goes to a stand-in,
which it then reads in that file's place.
"""

import builtins
import contextlib
import os
import pathlib
import shutil
import sys
from typing import Any

from rankwise.dry.made_files import MadeFiles

_open, _open_descriptor, _mkdir = builtins.open, os.open, os.mkdir
_rename, _unlink, _rmdir, _truncate = os.replace, os.unlink, os.rmdir, os.truncate
_symlink = os.symlink
_KEEP_THE_ORIGINALS = ("_io", "posix", "rankwise")
_OF_THE_SYSTEM = ("/dev/", "/proc/", "/sys/")


class FileGuard:
    def __init__(self, made: MadeFiles) -> None:
        self.kept: dict[str, None] = {}
        """The old files that the program tried to change."""
        self._made = made
        self._removed: set[str] = set()

    def install(self) -> None:
        functions = {
            "mkdir": self._mkdir,
            "open": self._open_descriptor,
            "remove": self._unlink,
            "rename": self._rename,
            "replace": self._rename,
            "rmdir": self._rmdir,
            "symlink": self._symlink,
            "truncate": self._truncate,
            "unlink": self._unlink,
        }
        guarded = {id(getattr(os, name)): function for name, function in functions.items()}
        _replace_in_modules(guarded | {id(_open): self._open})
        # In Python 3.10, pathlib keeps the functions that it found when it was imported.
        if accessor := getattr(pathlib, "_normal_accessor", None):
            vars(accessor).update(functions, open=self._open)

    def path_to_write(self, path: str, *, keeps_contents: bool = False, folder: int | None = None) -> str:
        real = os.path.realpath(_absolute(path, folder))
        if not os.path.exists(real):
            self._made.note_made(real)
        if not os.path.isfile(real) or not self._is_old(real):
            return path
        self.kept[real] = None
        stand_in = self._made.stand_in(real)
        if not os.path.exists(stand_in):
            with _open(stand_in, "wb") as new:
                if keeps_contents:
                    with _open(real, "rb") as old:
                        shutil.copyfileobj(old, new)
        return stand_in

    def path_to_read(self, path: str, folder: int | None = None) -> str:
        if not self.kept:
            return path
        stand_in = self._made.stand_in(os.path.realpath(_absolute(path, folder)))
        return stand_in if os.path.exists(stand_in) else path

    def note_made_up(self, path: str) -> None:
        self._made.note_made_up(os.path.realpath(path))

    def note_made_up_size(self, size: int) -> None:
        self._made.note_made_up_size(size)

    def _is_old(self, path: str) -> bool:
        # What another program or native code has put into a new folder is new too.
        is_in_new_folder = self._made.was_made(os.path.dirname(path)) and not _has_other_names(path)
        is_ours = is_in_new_folder or self._made.was_made(path) or self._made.holds(path)
        is_special = path.startswith(_OF_THE_SYSTEM) and not path.startswith("/dev/shm/")
        is_stored = os.path.isfile(path) or os.path.isdir(path) or os.path.islink(path)
        if is_ours or is_special or not is_stored:
            return False
        # Other processes lock the same file, and it has nothing to lose.
        return not (path.endswith(".lock") and os.lstat(path).st_size == 0)

    def _path_for(self, file: Any, flags: int, folder: int | None = None) -> Any:
        if not isinstance(file, str | bytes | os.PathLike):
            return file
        path = os.fsdecode(file)
        is_overwritten = flags & os.O_TRUNC or (flags & (os.O_WRONLY | os.O_RDWR) and not flags & os.O_APPEND)
        if flags & os.O_CREAT and not os.path.lexists(_absolute(path, folder)):
            chosen = self.path_to_write(path, folder=folder)
        elif is_overwritten and not flags & os.O_EXCL:
            chosen = self.path_to_write(path, keeps_contents=not flags & os.O_TRUNC, folder=folder)
        else:
            chosen = self.path_to_read(path, folder)
        return file if chosen == path else chosen

    def _open(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        # An opener decides by itself what to open, and does that with `os.open`.
        if kwargs.get("opener") is None:
            file = self._path_for(file, _flags_of(mode))
        return _open(file, mode, *args, **kwargs)

    def _open_descriptor(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        return _open_descriptor(self._path_for(path, flags, dir_fd), flags, mode, dir_fd=dir_fd)

    def _truncate(self, path: Any, length: int) -> None:
        _truncate(self._path_for(path, os.O_RDWR), length)

    def _mkdir(self, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        entry = _entry(path, dir_fd)
        if entry not in self._removed:
            _mkdir(path, mode, dir_fd=dir_fd)
            self._made.note_made(entry)

    def _symlink(
        self, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: int | None = None
    ) -> None:
        entry = _entry(dst, dir_fd)
        if entry not in self.kept:
            _symlink(src, dst, target_is_directory, dir_fd=dir_fd)
            self._made.note_made(entry)

    def _unlink(self, path: Any, *, dir_fd: int | None = None) -> None:
        entry = _entry(path, dir_fd)
        if self._is_old(entry):
            self.kept[entry] = None
        else:
            _unlink(path, dir_fd=dir_fd)
            self._made.note_removed(entry)

    def _rmdir(self, path: Any, *, dir_fd: int | None = None) -> None:
        entry = _entry(path, dir_fd)
        if self._is_old(entry) or any(kept.startswith(entry + os.sep) for kept in self.kept):
            self._removed.add(entry)
        else:
            _rmdir(path, dir_fd=dir_fd)
            self._made.note_removed(entry)

    def _rename(
        self, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None
    ) -> None:
        source, target = _entry(src, src_dir_fd), _entry(dst, dst_dir_fd)
        if self._is_old(source):
            self.kept[source] = None
            self._removed.add(source)
        elif self._is_old(target):
            self.kept[target] = None
            self._move_aside(source, self._made.stand_in(target))
        else:
            _rename(source, target)
            self._note_moved(source, target)

    def _move_aside(self, source: str, stand_in: str) -> None:
        # As a stand-in, a link would lead later writes to the file that it names.
        if os.path.islink(source):
            _unlink(source)
            return
        if os.path.isdir(source):
            shutil.rmtree(source)
            return
        with contextlib.suppress(FileNotFoundError):
            _unlink(stand_in)
        shutil.move(source, stand_in)

    def _note_moved(self, source: str, target: str) -> None:
        self._made.note_moved(source, target)
        for folder, folders, files in os.walk(target):
            for name in folders + files:
                moved = os.path.join(folder, name)
                self._made.note_moved(source + moved.removeprefix(target), moved)


def _replace_in_modules(replacements: dict[int, Any]) -> None:
    """By identity, since a module such as `tarfile` keeps a function under a name of its own."""
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] in _KEEP_THE_ORIGINALS or type(module) is not type(sys):
            continue
        for name, value in list(vars(module).items()):
            if id(value) in replacements:
                vars(module)[name] = replacements[id(value)]


def _has_other_names(path: str) -> bool:
    return os.path.isfile(path) and os.lstat(path).st_nlink > 1


def _absolute(path: str, folder: int | None) -> str:
    return path if folder is None else os.path.join(os.readlink(f"/proc/self/fd/{folder}"), path)


def _entry(path: Any, folder: int | None) -> str:
    """The real path, except that a link stands for itself."""
    whole = _absolute(os.fsdecode(path), folder)
    if os.path.islink(whole):
        return os.path.join(os.path.realpath(os.path.dirname(whole)), os.path.basename(whole))
    return os.path.realpath(whole)


def _flags_of(mode: str) -> int:
    letters = {
        "w": os.O_WRONLY | os.O_CREAT | os.O_TRUNC,
        "a": os.O_WRONLY | os.O_CREAT | os.O_APPEND,
        "x": os.O_WRONLY | os.O_CREAT | os.O_EXCL,
        "+": os.O_RDWR,
    }
    flags = 0
    for letter in mode:
        flags |= letters.get(letter, 0)
    return flags
