"""Remembers which planted faults were found, for one build of torch and of the checkers.

Each is an empty file. A fault that was missed is never remembered, so it is tried again in the next run.
"""

import contextlib
import functools
import hashlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from rankwise.support.cache import cache_root

_FORMAT = 1
_PACKAGE = Path(__file__).parents[3]
_CHECKER_FOLDERS = (
    "_native",
    "_torch",
    "instruments",
    "memory",
    "sanitize",
    "session/drivers/canary",
    "support",
    "virtual",
)
_SOURCE_SUFFIXES = (".py", ".cpp", ".h")
_TORCH_SOURCES = ("version.py", "autograd/*.py", "distributed/*.py", "utils/_python_dispatch.py")
_TORCH_BINARIES = ("_C*.so", "lib/libtorch*")


def was_found(name: str) -> bool:
    return os.path.exists(_folder() / name)


def note_found(name: str) -> None:
    with contextlib.suppress(OSError):  # Without a cache, each run makes the trials again.
        (_folder() / name).touch()


@contextlib.contextmanager
def one_process_at_a_time() -> Iterator[None]:
    """So that pytest-xdist's workers share one round of trials."""
    from filelock import FileLock  # Slow to import, and most runs have nothing to try.

    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            _folder().mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(str(_folder() / "lock")))
        yield


@functools.cache
def _folder() -> Path:
    digest = hashlib.sha256(sys.version.encode())
    for part in (*_torch_build(), *_checker_sources()):
        digest.update(part + b"\0")
    return cache_root() / f"canary-{_FORMAT}" / digest.hexdigest()[:16]


def _torch_build() -> Iterator[bytes]:
    """Read from the files, since a torch that has been patched keeps its version."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return
    torch = Path(spec.origin).parent
    for pattern in _TORCH_SOURCES:
        for path in sorted(torch.glob(pattern)):
            yield path.read_bytes()
    for pattern in _TORCH_BINARIES:
        for path in sorted(torch.glob(pattern)):
            yield b"%d" % path.stat().st_size
    # Vendors' images patch torch from here.
    if start_up := getattr(sys.modules.get("sitecustomize"), "__file__", None):
        yield Path(start_up).read_bytes()


def _checker_sources() -> Iterator[bytes]:
    for folder in _CHECKER_FOLDERS:
        for path in sorted((_PACKAGE / folder).rglob("*")):
            if path.suffix in _SOURCE_SUFFIXES:
                yield path.read_bytes()
