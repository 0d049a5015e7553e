"""Whose frame this is: the user's, a library's, or the machinery's that runs them.

A path is judged by its text, so it may come from a snapshot or a log that was written on another machine.
"""

import contextlib
import enum
import functools
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator
from importlib.util import find_spec
from types import FrameType
from typing import NamedTuple

from rankwise.support.compiler_errors import traced_lines
from rankwise.support.generated import is_generated, origin_of

Line = tuple[str, int]
"""A file name and a line number."""

MACHINERY_PACKAGES = (
    "rankwise",
    "torch",
    "triton",
    "pytest",
    "_pytest",
    "pluggy",
    "xdist",
    "execnet",
    "typing_extensions",
    "click",
)

_MOST_LIBRARY_LINES = 3
_INSTALLED = re.compile(r"(?:.*/)?(?:site|dist)-packages/(?:[^/]+\.egg/)?(.*)")
_TORCH_BUILT_IN_PLACE = re.compile(r"(?:pytorch|\.runfiles|link-tree)/(torch/.*)")
_STANDARD_LIBRARY = re.compile(r"/lib(?:64)?/python3[.\d]*t?/|^[A-Za-z]:/(?:.*/)?Lib/")
# pytest prints paths from its root folder, which may lie inside the folder of the installed packages.
_TEST_MACHINERY = re.compile(r"(?:^|/)(?:torch/testing|numpy/testing|_pytest|pluggy)/|^(?:\.\./)*unittest/")
# Whole test suites ship there, and their lines are all the location that their findings have.
_TORCH_TESTS = "torch.testing._internal.distributed"

_own_packages: frozenset[str] = frozenset()

after_owners_change: list[Callable[[], object]] = []
"""For those who remember what `owner_of` said."""


class Owner(enum.Enum):
    """The values are those of `Owner` in virtual/native/core/python_stack.h."""

    USER = 0
    LIBRARY = 1
    """An installed package. Its line is shown beside the user's line that led to it."""
    MACHINERY = 2
    """Python, torch and the code it generates, Rankwise, and what starts a test or a command. Never shown."""


class Route(NamedTuple):
    """The lines of one stack that a finding shows."""

    line: Line
    """The innermost of the user's own code, or failing that, of a library."""
    library_lines: tuple[Line, ...] = ()
    """Where that line led: the innermost line of each library, in the order of the calls."""

    @property
    def innermost(self) -> Line:
        return self.library_lines[-1] if self.library_lines else self.line


def own_packages() -> frozenset[str]:
    return _own_packages


@contextlib.contextmanager
def counting_as_own(packages: Iterable[str]) -> Iterator[None]:
    """For the block, these installed packages and no others are the user's own code."""
    before = _own_packages
    _set_own_packages(frozenset(packages))
    try:
        yield
    finally:
        _set_own_packages(before)


def _set_own_packages(packages: frozenset[str]) -> None:
    global _own_packages
    if packages != _own_packages:
        _own_packages = packages
        owner_of.cache_clear()
        for forget in after_owners_change:
            forget()


@functools.lru_cache(maxsize=8192)
def owner_of(filename: str) -> Owner:
    module = module_of(filename)
    if is_generated(filename):
        return Owner.MACHINERY
    if is_in_package(module, _TORCH_TESTS):
        return Owner.LIBRARY
    if top_package(module) in MACHINERY_PACKAGES or _TEST_MACHINERY.search(filename.replace("\\", "/")):
        return Owner.MACHINERY
    if any(is_in_package(module, package) for package in _own_packages):
        return Owner.USER
    if module:
        return Owner.LIBRARY
    if filename.startswith(("<frozen", "<eval_with_key", *_python_folders())):
        return Owner.MACHINERY
    if _STANDARD_LIBRARY.search(filename.replace("\\", "/")):
        return Owner.MACHINERY
    return Owner.LIBRARY if filename.startswith("<") else Owner.USER


@functools.lru_cache(maxsize=8192)
def installed_path(filename: str) -> str:
    """Such as `torch/nn/functional.py`. Empty for a file that is in no installed package."""
    path = filename.replace("\\", "/")
    if match := _INSTALLED.fullmatch(path) or _TORCH_BUILT_IN_PLACE.search(path):
        return match.group(1)
    for package in _machinery_here():
        if filename.startswith(os.path.join(package, "")):
            return os.path.relpath(filename, os.path.dirname(package))
    return ""


def module_of(filename: str) -> str:
    """Such as `torch.nn.functional`. Empty for a file that is in no installed package."""
    return installed_path(filename).removesuffix(".py").replace("/", ".")


def top_package(module: str) -> str:
    return module.partition(".")[0]


def is_in_package(module: str, package: str) -> bool:
    return f"{module}.".lower().startswith(f"{package}.".lower())


@functools.cache
def _machinery_here() -> list[str]:
    """Their folders, for those that are installed as editable."""
    folders: list[str] = []
    for name in MACHINERY_PACKAGES:
        if spec := find_spec(name):
            folders += spec.submodule_search_locations or []
    return folders


@functools.cache
def _python_folders() -> tuple[str, str]:
    return os.path.join(sysconfig.get_path("scripts"), ""), os.path.join(os.path.dirname(os.__file__), "")


def user_line(innermost_first: Iterable[Line]) -> Line | None:
    """The innermost line of the user's own code, or failing that, of a library."""
    route = route_of(innermost_first)
    return None if route is None else route.line


def route_of(innermost_first: Iterable[Line]) -> Route | None:
    by_library: dict[str, Line] = {}
    fallback = None
    for line in with_origins(innermost_first):
        owner = owner_of(line[0])
        if owner is Owner.USER:
            nearest = list(by_library.values())[:_MOST_LIBRARY_LINES]
            return Route(line, tuple(reversed(nearest)))
        if owner is Owner.LIBRARY:
            fallback = fallback or Route(line)
            if module := module_of(line[0]):  # Generated code has no line that anyone could read.
                by_library.setdefault(top_package(module), line)
    return fallback


def with_origins(innermost_first: Iterable[Line]) -> Iterator[Line]:
    """The stack as it would be in eager code: a line that Inductor wrote gives way to those it came from."""
    compiled_file = None
    for line in innermost_first:
        if is_generated(line[0]):
            origin = origin_of(*line)
            yield from origin
            compiled_file = origin[-1][0] if origin else None
        elif line[0] == compiled_file:
            compiled_file = None  # The compiled function's own frame, which stands still at its first line.
        else:
            if compiled_file and module_of(line[0]) == "torch.autograd.graph":
                compiled_file = None  # Backward has no such frame.
            yield line


def library_at(route: Route | None) -> str:
    """The module in which the route ends. Empty unless that is a library's, and none of torch's suites."""
    if route is None or owner_of(route.innermost[0]) is not Owner.LIBRARY:
        return ""
    module = module_of(route.innermost[0])
    return "" if is_in_package(module, _TORCH_TESTS) else module


def walk(frame: FrameType | None) -> Iterator[Line]:
    while frame is not None:
        yield frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back


def calling_line() -> Line | None:
    return user_line(walk(sys._getframe(1)))


def calling_route() -> Route | None:
    return route_of(walk(sys._getframe(1)))


def raising_line(error: BaseException) -> Line | None:
    route = raising_route(error)
    return None if route is None else route.line


def raising_route(error: BaseException) -> Route | None:
    lines = [(frame.f_code.co_filename, number) for frame, number in traceback.walk_tb(error.__traceback__)]
    return route_of(reversed(lines + traced_lines(error)))
