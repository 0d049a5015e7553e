"""Which tensors, dtypes and reductions a communication call takes."""

import torch
import torch.distributed as dist

from rankwise.devices.conformance import collectives, layouts, point_to_point
from rankwise.devices.conformance.place import Place, expect
from rankwise.doctor.rules.rule import Topic

TOPIC = Topic("What a communication call takes", ranks=2)
rule = TOPIC.rule
_BACKEND = "`ProcessGroupNCCL.cpp`"
_LAYOUTS = f"`check_gpu_single_tensor` in {_BACKEND}"
_DTYPES = "`ncclDataType` in `NCCLUtils.hpp`"


@rule(
    "The device's backend serves no host tensor.",
    "`getBackend` in `ProcessGroup.cpp`",
    error="No backend type",
)
def host_collective(place: Place) -> None:
    dist.all_reduce(torch.ones(4))


@rule(
    "`all_reduce`, like most collectives, takes only contiguous or channels-last tensors.",
    _LAYOUTS,
    error="contiguous|dense",
)
def non_dense_collective(place: Place) -> None:
    layouts.non_dense_all_reduce(place)


@rule("A send or a receive takes no tensor with gaps.", _LAYOUTS, error="contiguous|dense")
def non_dense_transfer(place: Place) -> None:
    layouts.non_dense_p2p(place)


@rule(
    "A tensor travels in memory order, so a transposed one arrives scrambled.",
    f"`send` and `recv` in {_BACKEND}",
    "wrong",
)
def memory_order(place: Place) -> None:
    layouts.transposed_p2p(place)


@rule("No call takes `int16`, `uint16` or `uint32`, not even a broadcast.", _DTYPES, error="not supported")
def missing_dtype(place: Place) -> None:
    dist.broadcast(torch.zeros(4, dtype=torch.int16, device=place.device), 0)


@rule("There are no bitwise reductions.", f"`getNcclReduceOp` in {_BACKEND}", error="Cannot use")
def bitwise_reduction(place: Place) -> None:
    dist.all_reduce(place.values().int(), dist.ReduceOp.BOR)


@rule("`ReduceOp.AVG` works.", f"`ncclOp` in {_BACKEND}, and `ncclAvg` in `nccl.h`")
def average(place: Place) -> None:
    values = place.values()
    dist.all_reduce(values, dist.ReduceOp.AVG)
    expect(values, place.everyone().mean(0))


@rule("The parts of an `all_gather` may differ in size.", f"`allgather` in {_BACKEND}")
def uneven_parts(place: Place) -> None:
    collectives.all_gather_uneven(place)


@rule(
    "Tags are ignored, and a pair's messages are matched in order.",
    f"`send` and `recv` in {_BACKEND}, and the docstring of `isend`",
    "wrong",
)
def tags(place: Place) -> None:
    point_to_point.p2p_tags(place)


@rule("There is no receive from any source.", f"`recvAnysource` in {_BACKEND}", error="(?i)any ?source")
def any_source(place: Place) -> None:
    dist.recv(place.blank(4))
