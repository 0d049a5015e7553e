"""The store at which a job's ranks meet."""

import contextlib
import ctypes
import importlib
import inspect
import itertools
import os
import socket
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from rankwise.support.name_servers import without_name_servers

_LOOPBACK = "127.0.0.1"
_ERRORS_ONLY = 2

try:
    _log_level: ctypes.c_int | None = ctypes.c_int.in_dll(
        ctypes.CDLL(torch._C.__file__), "FLAGS_caffe2_log_level"
    )
except ValueError:  # Optional: a build with gflags has no such symbol, and then asks the name server.
    _log_level = None


def host_store(listener: socket.socket) -> dist.TCPStore:
    """On a socket that is already bound, so that no port is ever guessed."""
    address, port, *_ = listener.getsockname()
    with _connecting_to(address):
        return dist.TCPStore(
            address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )


def reach_store(address: str, port: int) -> dist.TCPStore:
    with _connecting_to(address):
        return dist.TCPStore(address, port)


def limit_agent_store_to(port: int) -> None:
    """Make `env://` and `tcp://` work in two cases that hang under torchrun.

    A program that picks its own port must host its own store, and one that makes its default group a
    second time must not find the first one's addresses.
    """
    rendezvous: Any = importlib.import_module("torch.distributed.rendezvous")
    if not hasattr(rendezvous, "_create_c10d_store"):  # Optional: no check depends on it.
        return
    create: Callable[..., dist.Store] = inspect.unwrap(rendezvous._create_c10d_store)
    uses = itertools.count()

    def create_store(hostname: str, wanted_port: int, *arguments: Any, **keywords: Any) -> dist.Store:
        is_ours = wanted_port == port
        before = os.environ.get("TORCHELASTIC_USE_AGENT_STORE", "False")
        os.environ["TORCHELASTIC_USE_AGENT_STORE"] = str(is_ours)
        try:
            with _connecting_to(hostname) if is_ours else contextlib.nullcontext():
                store = create(hostname, wanted_port, *arguments, **keywords)
        finally:
            os.environ["TORCHELASTIC_USE_AGENT_STORE"] = before
        use = next(uses) if is_ours else 0
        return dist.PrefixStore(f"use{use}", store) if use else store

    create_store.__wrapped__ = create  # type: ignore[attr-defined]
    rendezvous._create_c10d_store = create_store


@contextlib.contextmanager
def _connecting_to(address: str) -> Iterator[None]:
    """For its log, torch asks the name server what the address is called, on each connection.

    It asks about `::ffff:127.0.0.1`, which no hosts file has. A query that is lost costs five seconds, and
    one among many ranks' often is. When the lookup fails, torch warns and goes on.
    """
    if address != _LOOPBACK or _log_level is None:
        yield
        return
    before = _log_level.value
    _log_level.value = max(before, _ERRORS_ONLY)
    try:
        with without_name_servers():
            yield
    finally:
        _log_level.value = before
