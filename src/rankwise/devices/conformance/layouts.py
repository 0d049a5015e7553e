"""Tensors whose elements do not lie in order in memory. The gaps between them must not be touched."""

import torch
import torch.distributed as dist

from rankwise.devices.conformance.place import Place, by_name, expect


def _with_gaps(place: Place, values: torch.Tensor) -> torch.Tensor:
    """A matrix whose first column holds the values."""
    return torch.stack([values, place.blank(len(values)) - place.rank], dim=1)


def non_dense_all_reduce(place: Place) -> None:
    place.need_peer()
    matrix = _with_gaps(place, place.values())
    dist.all_reduce(matrix[:, 0])
    expect(matrix, _with_gaps(place, place.everyone().sum(0)))


def non_dense_broadcast(place: Place) -> None:
    place.need_peer()
    matrix = _with_gaps(place, place.values())
    dist.broadcast(matrix[:, 0], place.last)
    expect(matrix, _with_gaps(place, place.values(place.last)))


def non_dense_all_gather(place: Place) -> None:
    place.need_peer()
    matrices = [_with_gaps(place, place.blank(4)) for _ in range(place.size)]
    dist.all_gather([matrix[:, 0] for matrix in matrices], _with_gaps(place, place.values())[:, 0])
    expect(matrices, torch.stack([_with_gaps(place, row) for row in place.everyone()]))


def non_dense_p2p(place: Place) -> None:
    place.need_peer()
    matrix = _with_gaps(place, place.values())
    if place.rank == 0:
        dist.send(matrix[:, 0], 1)
    elif place.rank == 1:
        dist.recv(matrix[:, 0], 0)
        expect(matrix, _with_gaps(place, place.values(0)))


def transposed_p2p(place: Place) -> None:
    """A column-major tensor is sent to a row-major one."""
    place.need_peer()
    sent = place.values(0).view(2, 2).t()
    if place.rank == 0:
        dist.send(sent, 1)
    elif place.rank == 1:
        received = place.blank(2, 2)
        dist.recv(received, 0)
        expect(received, sent)


def sparse_all_reduce(place: Place) -> None:
    tensor = place.values().to_sparse()
    dist.all_reduce(tensor)
    expect(tensor.to_dense(), place.everyone().sum(0))


PROBES = by_name(
    *(non_dense_all_reduce, non_dense_broadcast, non_dense_all_gather),
    *(non_dense_p2p, transposed_p2p, sparse_all_reduce),
)
