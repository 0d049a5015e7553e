"""The first step in a watched interpreter. Most never import torch, so this imports next to nothing."""

from __future__ import annotations

import os

from rankwise.launch import WATCH_VARIABLE
from rankwise.support.importing import ImportWatch, when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

MARK = "rankwise-aware"
"""The name of a page in each process that has been armed, by which an overseer knows those that have not."""

_mark: object = None
_torch_watch: ImportWatch | None = None
_keeps_variable = False


def arm() -> None:
    """Have this process watched once it imports torch. A second call does nothing."""
    global _torch_watch
    if _mark is not None:
        return
    _leave_mark()
    if os.environ.get(WATCH_VARIABLE):
        _keep_variable()
        _torch_watch = when_imported("torch", _attach)


def disarm() -> None:
    """For a process that supervises others by itself, and chooses its own device."""
    if _torch_watch is not None:
        _torch_watch.stop()
        os.environ[WATCH_VARIABLE] = ""


def reach_descendants() -> None:
    """Have the processes that this one starts watched, whether or not it is watched itself."""
    from rankwise.launch.process import children

    _leave_mark()
    _keep_variable()
    children.pass_on("watch", arm)  # For an installation whose `.pth` files are not read.


def _leave_mark() -> None:
    """A fork inherits it, as it inherits the hooks, and a new program loses both."""
    global _mark
    if _mark is not None:
        return
    import mmap

    descriptor = os.memfd_create(MARK)
    os.ftruncate(descriptor, 1)
    _mark = mmap.mmap(descriptor, 1)
    os.close(descriptor)


def _keep_variable() -> None:
    """Keep the variable for a child that is given an environment of its own."""
    global _keeps_variable
    if not _keeps_variable:
        _keeps_variable = True
        when_imported("subprocess", _extend_popen)


def _extend_popen(subprocess: ModuleType) -> None:
    import functools

    start = subprocess.Popen.__init__

    @functools.wraps(start)
    def start_watched(process: object, /, *arguments: Any, **keywords: Any) -> None:
        given, folder = keywords.get("env"), os.environ.get(WATCH_VARIABLE)
        if given is not None and folder and WATCH_VARIABLE not in given:
            keywords["env"] = {**given, WATCH_VARIABLE: folder}
        start(process, *arguments, **keywords)

    subprocess.Popen.__init__ = start_watched


def _attach(_torch: ModuleType) -> None:
    folder = os.environ.get(WATCH_VARIABLE)
    if folder:
        # By name, since the rest of this package imports this module.
        __import__("rankwise.session.watched.attaching", fromlist=["attach"]).attach(folder)
