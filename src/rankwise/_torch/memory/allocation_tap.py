"""The native tap: it logs CPU allocations with their stacks, and links backward to forward on any device."""

import contextlib
import ctypes
import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from rankwise import _native
from rankwise._native.build import build
from rankwise.support.errors import UsageError
from rankwise.support.switches import shared

Table = NDArray[np.int64]
Stack = tuple[tuple[str, int, str], ...]

_SOURCES = Path(_native.__file__).with_name("tap")
_Receiver = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t)


class AllocationSite(NamedTuple):
    stack: Stack
    operator: str
    node: str
    """The autograd node being evaluated; empty outside backward."""
    forward: Stack
    is_after_node: bool


class TapLog(NamedTuple):
    sites: list[AllocationSite]
    """The last is empty, so that -1 stands for no site."""
    blocks: Table
    """Address, size, site, and the positions of birth and free."""
    times: Table
    failures: Table
    """Position, size and site."""
    backward_moments: Table
    """Time and site."""
    record_stream_calls: Table


@functools.cache
def _library() -> ctypes.PyDLL:
    library = ctypes.PyDLL(str(build("memory tap", [_SOURCES], ["-O2"])))
    library.rankwise_position.restype = ctypes.c_int64
    library.rankwise_adopt.argtypes = [ctypes.c_void_p]
    return library


@contextlib.contextmanager
def tapping(*, cpu: bool, accelerator: bool, outermost: CodeType | None) -> Iterator[None]:
    """Raises `UsageError` where the tap cannot be built or does not work.

    Stacks end at `outermost`, which saves walking through pytest's frames for every allocation.
    """
    library = _library()
    with contextlib.ExitStack() as running:
        running.enter_context(
            shared("log", lambda on: library.rankwise_start() if on else library.rankwise_stop())
        )
        running.enter_context(shared("autograd", library.rankwise_follow_autograd))
        if accelerator:
            running.enter_context(shared("moments", library.rankwise_log_moments))
        if cpu:
            running.enter_context(shared("allocator", library.rankwise_tap_allocator))
            _check_that_it_sees()
        library.rankwise_end_stacks_at(ctypes.c_void_p(id(outermost)))
        running.callback(library.rankwise_end_stacks_at, None)
        yield


def _check_that_it_sees() -> None:
    before = position()
    with torch.utils._python_dispatch._disable_current_modes():
        torch.empty(1, device="cpu")
    if position() == before:
        raise UsageError("torch's CPU allocator has been replaced by one that cannot be watched")


def position() -> int:
    """How many allocations and frees the log holds."""
    return int(_library().rankwise_position())


def adopt(storages: Iterable[torch.UntypedStorage]) -> None:
    """Watch for the frees of CPU storages that are older than the tap."""
    for storage in storages:
        _library().rankwise_adopt(storage._cdata)


def read_log() -> TapLog:
    tables: list[bytes] = []
    _library().rankwise_read(_Receiver(lambda address, size: tables.append(_copy(address, size))))
    names = tables[0].decode(errors="replace").split("\0")
    frames, stacks, sites, blocks, times, failures, moments, calls = (
        np.frombuffer(table, np.int64).reshape(-1, width)
        for table, width in zip(tables[1:], (2, 2, 5, 5, 1, 3, 2, 2), strict=True)
    )
    describe = functools.cache(_describe_frame)
    described = [describe(code, line) for code, line in frames.tolist()]
    by_id: list[Stack] = [*(tuple(described[first : first + depth]) for first, depth in stacks.tolist()), ()]
    named = [
        AllocationSite(
            by_id[stack], names[op].removeprefix("aten::"), names[node], by_id[forward], bool(is_after)
        )
        for stack, op, node, forward, is_after in [*sites.tolist(), (-1, -1, -1, -1, 0)]
    ]
    return TapLog(named, blocks, times.ravel(), failures, moments, calls)


def _copy(address: int, size: int) -> bytes:
    return bytes((ctypes.c_char * size).from_address(address))


def _describe_frame(address: int, line: int) -> tuple[str, int, str]:
    code: Any = ctypes.cast(address, ctypes.py_object).value
    return code.co_filename, line, code.co_name
