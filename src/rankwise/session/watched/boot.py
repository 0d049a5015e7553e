"""The first step in a watched interpreter. Most never import torch, so this imports next to nothing."""

from __future__ import annotations

import os
import sys

from rankwise.launch import WATCH_VARIABLE
from rankwise.support.importing import ImportWatch, when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

MARK = "rankwise-aware"
"""The name of a page in each process that has been armed, by which an overseer knows those that have not."""

IGNORE_VARIABLE = "RANKWISE_IGNORE"
"""The rules of the `rankwise.ignore` blocks that a process was started in, with commas between them."""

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
    children.pass_on("watch", _InChild({}))


class _InChild:
    """The first step of a child of `multiprocessing`. It serves even where `.pth` files are not read."""

    def __init__(self, variables: dict[str, str]) -> None:
        self._variables = variables

    def __reduce__(self) -> tuple[Any, ...]:
        return _InChild, (_ignored_here(),)

    def __call__(self) -> None:
        os.environ.update(self._variables)
        arm()


def _ignored_here() -> dict[str, str]:
    ignoring = sys.modules.get("rankwise.records.ignoring")
    rules = ignoring.rules_of_blocks() if ignoring else ()
    return {IGNORE_VARIABLE: ",".join(sorted(rules))} if rules else {}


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
        if folder and (given is not None or _ignored_here()):
            keywords["env"] = {
                WATCH_VARIABLE: folder,
                **(os.environ if given is None else given),
                **_ignored_here(),
            }
        start(process, *arguments, **keywords)

    subprocess.Popen.__init__ = start_watched


def _attach(_torch: ModuleType) -> None:
    import gc

    folder = os.environ.get(WATCH_VARIABLE)
    if not folder:
        return
    # Our imports would set off a collection of all that torch has just made, which takes as long as they do.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        # By name, since the rest of this package imports this module.
        __import__("rankwise.session.watched.attaching", fromlist=["attach"]).attach(folder)
    finally:
        if was_collecting:
            gc.enable()
