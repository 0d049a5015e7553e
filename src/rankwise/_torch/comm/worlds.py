"""Tells one listener when this process makes a default group, and lets its members agree on a name."""

import contextlib
import functools
import inspect
import os
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from rankwise._torch.comm import hooks
from rankwise._torch.patching import replace

# Their ranks are threads of this process, or do not exist.
_BACKENDS_WITHOUT_PEERS = ("fake", "threaded")


@dataclass(frozen=True)
class NewWorld:
    rank: int
    size: int
    store: dist.Store

    @property
    def port(self) -> int | None:
        """That of the store, if it has one."""
        store = _innermost(self.store)
        return store.port if isinstance(store, dist.TCPStore) else None

    def agree_on_name(self) -> str:
        """Only the store is sure to be shared by exactly the members. No rank waits for another here.

        Raises `NotImplementedError` for a store that cannot do this.
        """
        proposal = uuid.uuid4().hex
        if self.size == 1:
            return proposal
        if self.rank < 0 or type(_innermost(self.store)) is dist.Store:
            raise NotImplementedError  # MPI finds its ranks without a store.
        # A launcher's store serves one world after another, also after a restart that some ranks missed.
        prefix = f"rankwise/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/{self.size}"
        try:
            turn = self.store.add(f"{prefix}/rank{self.rank}", 1)
            return str(self.store.compare_set(f"{prefix}/world{turn}", "", proposal).decode())
        except dist.DistError:
            raise
        except RuntimeError as error:  # pybind11's answer for a method that a Python store lacks.
            raise NotImplementedError from error


_listener: Callable[[NewWorld], None] | None = None


def listen(listener: Callable[[NewWorld], None] | None) -> None:
    """The listener hears of a world before the sanitizer does."""
    global _listener
    if listener is not None:
        _install()
    _listener = listener


@functools.cache
def _install() -> None:
    def announcing(create: Any) -> Any:
        signature = inspect.signature(create)

        @functools.wraps(create)
        def create_group(*args: Any, **kwargs: Any) -> Any:
            if _listener is not None:
                given = signature.bind(*args, **kwargs).arguments
                has_peers = not any(name in str(given["backend"]) for name in _BACKENDS_WITHOUT_PEERS)
                if has_peers and not given["global_ranks_in_group"]:
                    _listener(NewWorld(given["group_rank"], given["group_size"], given["store"]))
            return create(*args, **kwargs)

        return create_group

    # If this fails, so does the sanitizer's start, and that is reported.
    with contextlib.suppress(Exception):
        hooks.install()
    replace(distributed_c10d, "_new_process_group_helper", announcing)


def _innermost(store: dist.Store) -> dist.Store:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store
