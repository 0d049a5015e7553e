"""Finds the user's line in a stack that also holds torch's, pytest's and our own frames."""

import enum
import functools
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from types import FrameType

Line = tuple[str, int]
"""A file name and a line number."""

_MACHINERY_PACKAGES = ("rankwise", "torch", "_pytest", "pluggy", "xdist", "execnet", "typing_extensions")
# Whole test suites ship there, and their lines are all the location that their findings have.
_TORCH_TESTS = os.path.join("torch", "testing", "_internal", "distributed", "")


class Owner(enum.Enum):
    USER = enum.auto()
    LIBRARY = enum.auto()
    """An installed package. Its line is shown only when the stack has none of the user's."""
    MACHINERY = enum.auto()
    """Python, torch, pytest and Rankwise. Never shown as a location."""


@functools.cache
def _machinery_paths() -> tuple[str, ...]:
    paths = [os.path.join(sysconfig.get_path("scripts"), "")]
    for name in _MACHINERY_PACKAGES:
        if (spec := find_spec(name)) and spec.origin:
            paths.append(spec.origin.removesuffix("__init__.py"))
    return tuple(paths)


@functools.lru_cache(maxsize=8192)
def owner_of(filename: str) -> Owner:
    if _TORCH_TESTS in filename:
        return Owner.LIBRARY
    if filename.startswith(("<frozen", "<eval_with_key", *_machinery_paths())):
        return Owner.MACHINERY
    if filename.startswith("<") or "site-packages" in filename or "dist-packages" in filename:
        return Owner.LIBRARY
    if filename.startswith(os.path.join(os.path.dirname(os.__file__), "")):
        return Owner.MACHINERY
    return Owner.USER


def user_line(innermost_first: Iterable[Line]) -> Line | None:
    """The innermost line of the user's own code, or failing that, of a library."""
    fallback = None
    for line in innermost_first:
        owner = owner_of(line[0])
        if owner is Owner.USER:
            return line
        if owner is Owner.LIBRARY and fallback is None:
            fallback = line
    return fallback


def walk(frame: FrameType | None) -> Iterator[Line]:
    while frame is not None:
        yield frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back


def calling_line() -> Line | None:
    return user_line(walk(sys._getframe(1)))


def raising_line(error: BaseException) -> Line | None:
    lines = [(frame.f_code.co_filename, number) for frame, number in traceback.walk_tb(error.__traceback__)]
    return user_line(reversed(lines))
