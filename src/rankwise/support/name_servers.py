"""Keeps a thread's lookups of host names off the network."""

import contextlib
import ctypes
from collections.abc import Iterator

_RES_INIT = 1

_libc = ctypes.CDLL(None)


class _ResolverState(ctypes.Structure):
    """The first members of `struct __res_state` in resolv.h. Each thread has its own."""

    _fields_ = (("retrans", ctypes.c_int), ("retry", ctypes.c_int), ("options", ctypes.c_ulong))


@contextlib.contextmanager
def without_name_servers() -> Iterator[None]:
    """The hosts file is still read. With glibc, any other lookup on this thread fails at once."""
    if not hasattr(_libc, "__res_init"):
        yield
        return
    state = ctypes.CFUNCTYPE(ctypes.POINTER(_ResolverState))(("__res_state", _libc))().contents
    if not state.options & _RES_INIT:
        _libc["__res_init"]()
    attempts, state.retry = state.retry, 0
    try:
        yield
    finally:
        state.retry = attempts
