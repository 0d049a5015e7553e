"""Process groups, where torch has no public call."""

import contextlib
import gc
import importlib
import sys
import time
from pathlib import Path

import torch.distributed as dist
from torch.distributed import distributed_c10d

_RUNNABLE_WORKER = b"(pt_gloo_runloop) R "
_MOST_SECONDS_FOR_WORKERS = 5

_kept_until_exit: list[object] = []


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
