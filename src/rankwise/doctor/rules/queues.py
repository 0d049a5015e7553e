"""How communication calls are queued, and when they block the host or each other."""

from collections.abc import Iterable

import torch
import torch.distributed as dist

from rankwise.devices.conformance.place import Place, expect, require
from rankwise.doctor.rules.rule import Topic, need_accelerator
from rankwise.doctor.rules.waits import read_copy_after

TOPIC = Topic("How communication is queued", ranks=2)
rule = TOPIC.rule
_BACKEND = "`ProcessGroupNCCL.cpp`"
_COLLECTIVE = f"`collective` in {_BACKEND}"
_TRANSFER = f"`pointToPoint` in {_BACKEND}"
_COMMUNICATORS = f"`initNCCLComm` in {_BACKEND}, and `ncclCommInitRank` in `nccl.h`"


def _make_communicator(place: Place) -> None:
    """NCCL also connects the ranks at a first call, and that blocks the host."""
    values = place.values()
    dist.all_reduce(values)
    values.cpu()


def _wait_for(works: Iterable[dist.Work | None]) -> None:
    for work in works:
        assert work is not None
        work.wait()


def _reduce_ahead_of_peer(place: Place, *, async_op: bool) -> None:
    """Rank 1 starts only after rank 0's call has returned."""
    _make_communicator(place)
    values = place.values()
    if place.rank == 1:
        place.store.wait(["returned"])
    work = dist.all_reduce(values, async_op=async_op)
    if async_op:
        work.wait()
    place.store.set("returned", "")
    expect(values, place.everyone().sum(0))


@rule(
    "After the first, a blocking collective returns once it is queued, before its peers have come.",
    _COLLECTIVE,
)
def returns_when_queued(place: Place) -> None:
    _reduce_ahead_of_peer(place, async_op=False)


@rule(
    "`wait()` without a timeout orders the current stream, and does not block the host.",
    f"`WorkNCCL::wait` in {_BACKEND}",
)
def wait_orders_stream(place: Place) -> None:
    _reduce_ahead_of_peer(place, async_op=True)


@rule("A group's asynchronous collectives run in turn, so a wait for the last serves for all.", _COLLECTIVE)
def last_handle(place: Place) -> None:
    tensors = [place.values() for _ in range(3)]
    works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
    _wait_for(works[-1:])
    expect(tensors, place.everyone().sum(0).repeat(3))


@rule("`barrier()` makes the host wait for the current stream.", f"`barrier` in {_BACKEND}")
def barrier_waits(place: Place) -> None:
    need_accelerator(place)
    _make_communicator(place)
    read_copy_after(place, lambda values: dist.barrier())


@rule(
    "A pair's sends and receives share a stream, so `irecv` and then `isend` on both ranks never ends.",
    f"{_TRANSFER}, and `ncclRecv` in `nccl.h`",
    "hangs",
)
def receive_before_send(place: Place) -> None:
    peer, received = 1 - place.rank, place.blank(4)
    _wait_for([dist.irecv(received, peer), dist.isend(place.values(), peer)])
    expect(received, place.values(peer))


@rule(
    "A pair's first transfer blocks until both have come, so a ring needs a batch.",
    f"`pointToPoint` and {_COMMUNICATORS}",
    "hangs",
    ranks=3,
)
def unbatched_ring(place: Place) -> None:
    before, after = (place.rank - 1) % place.size, (place.rank + 1) % place.size
    received = place.blank(4)
    _wait_for([dist.isend(place.values(), after), dist.irecv(received, before)])
    expect(received, place.values(before))


@rule(
    "Without `device_id=`, a batch and a plain `recv` use different communicators, and never meet.",
    _TRANSFER,
    "hangs",
)
def batch_meets_plain_receive(place: Place) -> None:
    values = place.values()
    if place.rank == 0:
        _wait_for(dist.batch_isend_irecv([dist.P2POp(dist.isend, values, 1)]))
    else:
        dist.recv(values, 0)
    expect(values, place.values(0))


@rule(
    "If a group's first call is a batch, all its ranks must take part.",
    f"{_COMMUNICATORS}; the docstring of `batch_isend_irecv` calls it undefined",
    "hangs",
    ranks=3,
)
def first_batch_on_part(place: Place) -> None:
    if place.rank < 2:
        values = place.values()
        transfer = dist.irecv if place.rank else dist.isend
        _wait_for(dist.batch_isend_irecv([dist.P2POp(transfer, values, 1 - place.rank)]))
        expect(values, place.values(0))


@rule(
    "A group's first call blocks until all have come, so first calls on two groups must be in one order.",
    _COMMUNICATORS,
    "hangs",
)
def first_calls_crossed(place: Place) -> None:
    groups = [dist.new_group(), dist.new_group()]
    if place.rank == 1:
        groups.reverse()
    tensors = [place.values(), place.values()]
    pairs = zip(tensors, groups, strict=True)
    _wait_for([dist.all_reduce(tensor, group=group, async_op=True) for tensor, group in pairs])
    expect(tensors, place.everyone().sum(0).repeat(2))


def _exchange(place: Place, peer: int) -> tuple[list[dist.Work], torch.Tensor]:
    received = place.blank(4)
    batch = [dist.P2POp(dist.isend, place.values(), peer), dist.P2POp(dist.irecv, received, peer)]
    works = dist.batch_isend_irecv(batch)
    _wait_for(works)
    return works, received


@rule(
    "A batch gives one handle in all.",
    "`batch_isend_irecv`, and `supportsCoalescing` in `ProcessGroupNCCL.hpp`",
)
def one_handle(place: Place) -> None:
    works, _ = _exchange(place, 1 - place.rank)
    require(len(works) == 1, f"there were {len(works)}")


@rule("In a batch, a rank can send to itself.", f"{_TRANSFER}, and the docstring of `isend`")
def send_to_self(place: Place) -> None:
    _, received = _exchange(place, place.rank)
    expect(received, place.values())
