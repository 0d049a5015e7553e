"""Process groups and stores, where torch has no public call."""

import contextlib
import gc
import importlib
import inspect
import itertools
import os
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

_RUNNABLE_WORKER = b"(pt_gloo_runloop) R "
_MOST_SECONDS_FOR_WORKERS = 5

_kept_until_exit: list[object] = []


def host_store(listener: socket.socket) -> dist.TCPStore:
    """On a socket that is already bound, so that no port is ever guessed."""
    address, port, *_ = listener.getsockname()
    return dist.TCPStore(
        address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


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
            store = create(hostname, wanted_port, *arguments, **keywords)
        finally:
            os.environ["TORCHELASTIC_USE_AGENT_STORE"] = before
        use = next(uses) if is_ours else 0
        return dist.PrefixStore(f"use{use}", store) if use else store

    create_store.__wrapped__ = create  # type: ignore[attr-defined]
    rendezvous._create_c10d_store = create_store


def group_count() -> int:
    return len(distributed_c10d._world.pg_map)


def keep_groups_until_exit() -> None:
    """A group that is freed joins its threads while it holds the GIL, which they may be waiting for."""
    holders = (dist.ProcessGroup, dist.Reducer)
    _kept_until_exit.extend(item for item in gc.get_referents(*gc.get_objects()) if type(item) in holders)


def let_workers_finish() -> None:
    """Before the interpreter ends. gloo's threads drop a call's tensors only after its wait has returned.

    That takes the GIL, and a thread that asks for it too late aborts the process.
    """
    deadline = time.monotonic() + _MOST_SECONDS_FOR_WORKERS
    while _has_busy_worker() and time.monotonic() < deadline:
        time.sleep(0.001)


def _has_busy_worker() -> bool:
    for path in Path("/proc/self/task").glob("*/stat"):
        with contextlib.suppress(OSError):
            if _RUNNABLE_WORKER in path.read_bytes():
                return True
    return False


def clear_sharding_caches() -> None:
    """DTensor's caches would hand one test's mesh to the next. Each is optional, since versions differ."""
    if "torch.distributed.tensor" not in sys.modules:
        return
    debug = importlib.import_module("torch.distributed.tensor.debug")
    if clear := getattr(debug, "_clear_sharding_prop_cache", None):
        clear()
    redistribute = sys.modules.get("torch.distributed.tensor._redistribute")
    if plans := getattr(redistribute, "_gen_transform_infos", None):
        getattr(plans, "cache_clear", bool)()
    getattr(redistribute, "clear_redistribute_planner_cache", bool)()
