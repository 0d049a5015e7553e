"""Ends a forked process as the interpreter would, without undoing what its parent set up.

The interpreter's own shutdown would run the parent's clean-up a second time, and takes longer than a test.
"""

import atexit
import contextlib
import ctypes
import gc
import io
import logging
import os
import sys
import threading
import traceback
import weakref
from typing import Any, NoReturn

_exit = os._exit
_libc = ctypes.CDLL(None)
_last_forgotten = -1
"""The index of a `weakref.finalize`."""


def forget_inherited_exit_handlers() -> None:
    """Where the parent has done this too, only what it has registered since is touched, and so copied."""
    global _last_forgotten
    atexit._clear()
    finalize: Any = weakref.finalize
    known = _last_forgotten
    for entry in reversed(finalize._registry.values()):
        if entry.index <= known:
            break
        entry.atexit = False
        _last_forgotten = max(_last_forgotten, entry.index)
    finalize._registered_with_atexit = False
    # These two serve whichever process runs them, and are registered only on import.
    atexit.register(logging.shutdown)
    if workers := sys.modules.get("multiprocessing.util"):
        sys.modules["multiprocessing.process"]._children.clear()
        atexit.register(workers._exit_function)


def join_threads() -> None:
    """Wait for the threads that the interpreter would wait for."""
    threading._shutdown()  # type: ignore[attr-defined]


def run_exit_handlers() -> None:
    atexit._run_exitfuncs()


def flush_open_files() -> None:
    for candidate in gc.get_objects():
        if issubclass(type(candidate), io.IOBase):
            with contextlib.suppress(Exception):
                candidate.flush()


def leave_fork(error: BaseException | None, *, with_handlers: bool = False) -> NoReturn:
    """End a child of `os.fork` that has run out of the user's code, with the status that Python gives."""
    code = error.code if isinstance(error, SystemExit) else int(error is not None)
    if error is not None and not isinstance(error, SystemExit):
        traceback.print_exception(error)
    elif not isinstance(code, int | None):
        print(code, file=sys.stderr)
        code = 1
    if with_handlers:
        join_threads()
    leave(int(code or 0), with_handlers=with_handlers)


def leave(status: int, *, with_handlers: bool = True) -> NoReturn:
    if with_handlers:
        run_exit_handlers()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    _libc.fflush(None)
    _exit(status)
