"""torchrun's rendezvous, with its shared state as JSON: torch itself would unpickle it from the network."""

import importlib
import os
import pickle
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple
from unittest import mock

import msgspec
import torch.distributed as dist
from torch.distributed.elastic.rendezvous import RendezvousParameters, registry

_dynamic: Any = importlib.import_module("torch.distributed.elastic.rendezvous.dynamic_rendezvous")

_Node = tuple[str, int, int]


class _State(msgspec.Struct):
    round: int
    complete: bool
    deadline: datetime | None
    closed: bool
    participants: list[tuple[_Node, int]]
    wait_list: list[_Node]
    redundancy_list: list[_Node]
    last_heartbeats: list[tuple[_Node, datetime]]


class _JsonInPlaceOfPickle:
    PickleError = pickle.PickleError

    @staticmethod
    def dumps(state: Any) -> bytes:
        def plain(node: Any) -> _Node:
            return node.addr, node.pid, node.local_id

        return msgspec.json.encode(
            _State(
                state.round,
                state.complete,
                state.deadline,
                state.closed,
                [(plain(node), rank) for node, rank in state.participants.items()],
                [plain(node) for node in state.wait_list],
                [plain(node) for node in state.redundancy_list],
                [(plain(node), time) for node, time in state.last_heartbeats.items()],
            )
        )

    @staticmethod
    def loads(data: bytes) -> Any:
        try:
            plain = msgspec.json.decode(data, type=_State)
        except msgspec.DecodeError as error:
            raise pickle.PickleError(f"the rendezvous is not one of Rankwise's: {error}") from error
        node, state = _dynamic._NodeDesc, _dynamic._RendezvousState()
        state.round, state.complete = plain.round, plain.complete
        state.deadline, state.closed = plain.deadline, plain.closed
        state.participants = {node(*fields): rank for fields, rank in plain.participants}
        state.wait_list = {node(*fields) for fields in plain.wait_list}
        state.redundancy_list = {node(*fields) for fields in plain.redundancy_list}
        state.last_heartbeats = {node(*fields): time for fields, time in plain.last_heartbeats}
        return state


class Meeting(NamedTuple):
    store: dist.Store
    machine: int
    machines: int
    handler: object = None
    """It may host the store, so it must live as long as the store is used."""


def meet(
    backend: str, endpoint: str, run_id: str, least: int, most: int, address: str, options: Mapping[str, Any]
) -> Meeting:
    _dynamic.pickle = _JsonInPlaceOfPickle
    parameters = RendezvousParameters(backend, endpoint, run_id, least, most, address, **options)
    handler: Any = registry.get_rendezvous_handler(parameters)
    # Only the first round is used, so there is no call for torchrun's second store or for its heartbeats.
    with mock.patch.dict(os.environ, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1"):
        met = handler.next_rendezvous()
    getattr(handler, "_stop_heartbeats", bool)()
    return Meeting(met.store, met.rank, met.world_size, handler)
