"""Each collective, on dense float32 tensors."""

import time

import torch
import torch.distributed as dist

from rankwise._torch.comm import collectives
from rankwise.devices.conformance.place import Place, by_name, expect, require


def all_reduce(place: Place) -> None:
    tensor = place.values()
    dist.all_reduce(tensor)
    expect(tensor, place.everyone().sum(0))


def broadcast(place: Place) -> None:
    tensor = place.values()
    dist.broadcast(tensor, place.last)
    expect(tensor, place.values(place.last))


def reduce(place: Place) -> None:
    tensor = place.values()
    dist.reduce(tensor, place.last)
    if place.rank == place.last:
        expect(tensor, place.everyone().sum(0))


def all_gather(place: Place) -> None:
    gathered = [place.blank(4) for _ in range(place.size)]
    dist.all_gather(gathered, place.values())
    expect(gathered, place.everyone())


def all_gather_into_tensor(place: Place) -> None:
    gathered = place.blank(4 * place.size)
    collectives.all_gather_single(gathered, place.values())
    expect(gathered, place.everyone())


def all_gather_uneven(place: Place) -> None:
    place.need_peer()
    gathered = [place.blank(rank + 1) for rank in range(place.size)]
    dist.all_gather(gathered, place.values(count=place.rank + 1))
    expect(gathered, torch.cat([place.values(rank, rank + 1) for rank in range(place.size)]))


def gather(place: Place) -> None:
    gathered = [place.blank(4) for _ in range(place.size)] if place.rank == place.last else None
    dist.gather(place.values(), gathered, place.last)
    if gathered:
        expect(gathered, place.everyone())


def scatter(place: Place) -> None:
    part = place.blank(4)
    parts = [place.values(rank) for rank in range(place.size)] if place.rank == place.last else None
    dist.scatter(part, parts, place.last)
    expect(part, place.values())


def _pairs_for_me(place: Place) -> torch.Tensor:
    """Of each rank's values, two go to each rank."""
    return place.everyone(2 * place.size)[:, 2 * place.rank : 2 * place.rank + 2]


def _my_pairs(place: Place) -> list[torch.Tensor]:
    return [pair.clone() for pair in place.values(count=2 * place.size).split(2)]


def reduce_scatter(place: Place) -> None:
    part = place.blank(2)
    dist.reduce_scatter(part, _my_pairs(place))
    expect(part, _pairs_for_me(place).sum(0))


def reduce_scatter_tensor(place: Place) -> None:
    part = place.blank(2)
    collectives.reduce_scatter_single(part, torch.cat(_my_pairs(place)))
    expect(part, _pairs_for_me(place).sum(0))


def all_to_all(place: Place) -> None:
    received = [place.blank(2) for _ in range(place.size)]
    dist.all_to_all(received, _my_pairs(place))
    expect(received, _pairs_for_me(place))


def all_to_all_single(place: Place) -> None:
    received = place.blank(2 * place.size)
    dist.all_to_all_single(received, torch.cat(_my_pairs(place)))
    expect(received, _pairs_for_me(place))


def all_to_all_uneven(place: Place) -> None:
    place.need_peer()
    sent = [place.values(count=peer + 1) for peer in range(place.size)]
    count = place.rank + 1
    received = place.blank(count * place.size)
    dist.all_to_all_single(received, torch.cat(sent), [count] * place.size, [len(part) for part in sent])
    expect(received, place.everyone(count))


def barrier(place: Place) -> None:
    if place.rank == place.last:
        time.sleep(0.05)  # A barrier that does not wait would now be seen not to.
    place.store.add("arrived", 1)
    dist.barrier()
    arrived = place.store.add("arrived", 0)
    require(arrived == place.size, f"it returned when {arrived} of {place.size} ranks had arrived")


def async_op(place: Place) -> None:
    tensors = [place.values(), 2 * place.values()]
    works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
    for work in reversed(works):
        work.wait()
    total = place.everyone().sum(0)
    expect(tensors, torch.cat([total, 2 * total]))


def object_collectives(place: Place) -> None:
    gathered: list[object] = [None] * place.size
    dist.all_gather_object(gathered, "x" * place.rank)
    require(gathered == ["x" * rank for rank in range(place.size)], f"it gathered {gathered}")
    shared = [{"from": place.rank}]
    dist.broadcast_object_list(shared, place.last, device=place.device)
    require(shared == [{"from": place.last}], f"it broadcast {shared}")


def functional_collectives(place: Place) -> None:
    tensor = place.values()
    expect(collectives.functional_sum(tensor), place.everyone().sum(0))
    expect(tensor, place.values())


def subgroups(place: Place) -> None:
    groups = [dist.new_group(list(range(first, place.size, 2))) for first in range(min(2, place.size))]
    tensor = place.values()
    dist.all_reduce(tensor, group=groups[place.rank % 2])
    expect(tensor, place.everyone()[place.rank % 2 :: 2].sum(0))
    # Of two ranks each was alone in its group, and nothing has travelled yet.
    tensor = place.values()
    dist.all_reduce(tensor, group=dist.new_group(list(range(place.size))))
    expect(tensor, place.everyone().sum(0))


PROBES = by_name(
    *(all_reduce, broadcast, reduce, all_gather, all_gather_into_tensor, all_gather_uneven, gather, scatter),
    *(reduce_scatter, reduce_scatter_tensor, all_to_all, all_to_all_single, all_to_all_uneven),
    *(barrier, async_op, object_collectives, functional_collectives, subgroups),
)
