"""Sending from one rank to another."""

import torch
import torch.distributed as dist

from rankwise.devices.conformance.place import Place, by_name, expect, require


def p2p(place: Place) -> None:
    place.need_peer()
    if place.rank > 0:
        received = place.blank(4)
        dist.recv(received, place.rank - 1)
        expect(received, place.values(place.rank - 1))
    if place.rank < place.last:
        dist.send(place.values(), place.rank + 1)


def batch_p2p(place: Place) -> None:
    place.need_peer()
    before, after = (place.rank - 1) % place.size, (place.rank + 1) % place.size
    received = place.blank(4)
    ring = [dist.P2POp(dist.isend, place.values(), after), dist.P2POp(dist.irecv, received, before)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    expect(received, place.values(before))


def p2p_tags(place: Place) -> None:
    """Two messages are received in the reverse order, which only their tags can sort out."""
    place.need_peer()
    tensors = [place.values(tag) if place.rank == 0 else place.blank(4) for tag in (0, 1)]
    works = []
    if place.rank == 0:
        works = [dist.isend(tensors[tag], 1, tag=tag) for tag in (0, 1)]
    elif place.rank == 1:
        works = [dist.irecv(tensors[tag], 0, tag=tag) for tag in (1, 0)]
    for work in works:
        assert work is not None
        work.wait()
    if place.rank == 1:
        expect(tensors, torch.cat([place.values(0), place.values(1)]))


def p2p_any_source(place: Place) -> None:
    place.need_peer()
    if place.rank == place.last:
        dist.send(place.values(), 0)
    elif place.rank == 0:
        received = place.blank(4)
        sender = dist.recv(received)
        require(sender == place.last, f"it named rank {sender} as the sender")
        expect(received, place.values(place.last))


PROBES = by_name(p2p, batch_p2p, p2p_tags, p2p_any_source)
