"""Lets a rank make its groups though none of its peers is there."""

import functools
import importlib
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from rankwise._torch.comm.stores import reach_store
from rankwise._torch.patching import replace, required

_Backend: Any = torch._C._distributed_c10d.Backend


class _IsGloo(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _Backend) and instance.name() == "gloo"


def replace_gloo(add_stand_in: Callable[[Any, list[int]], None]) -> None:
    """`add_stand_in(group, members)` gives a boxed group the backend that takes gloo's place."""
    options = required(dist.ProcessGroupGloo, "_Options")
    members: list[int] = []

    class ProcessGroupGloo(metaclass=_IsGloo):
        _Options = options

        def __new__(cls, store: dist.Store, rank: int, size: int, *_more: object, **_named: object) -> Any:
            carrier = dist.ProcessGroup(store, rank, size)
            add_stand_in(carrier.boxed(), members if len(members) == size else list(range(size)))
            return carrier._get_backend(torch.device("cpu"))

    def notes_members(create: Any) -> Any:
        signature = inspect.signature(create)

        @functools.wraps(create)
        def create_group(*args: Any, **kwargs: Any) -> Any:
            members[:] = signature.bind(*args, **kwargs).arguments["global_ranks_in_group"]
            return create(*args, **kwargs)

        return create_group

    replace(c10d, "_new_process_group_helper", notes_members)
    for module in (dist, c10d):
        vars(module)["ProcessGroupGloo"] = ProcessGroupGloo
    # torch writes to these and copies them to split a group. The real ones would open sockets.
    _Backend.options = property(lambda backend: options())


def meet_at(address: str, port: int) -> None:
    """Every `env://` and `tcp://` leads to this store, which waits for nobody."""
    uses = itertools.count()

    def create_store(*_arguments: object, **_options: object) -> dist.Store:
        return dist.PrefixStore(f"use{next(uses)}", reach_store(address, port))

    replace(
        importlib.import_module("torch.distributed.rendezvous"), "_create_c10d_store", lambda _: create_store
    )
