"""Generates correct distributed programs as data, plants faults in them, and runs or replays them."""

from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from hypothesis import strategies as st

from rankwise.records import comm

ROOTED = ("broadcast", "reduce")
COLLECTIVES = ("all_reduce", "all_gather_into_tensor", "barrier", *ROOTED)
FAULTS = {
    "shape-mismatch": lambda step: step.op != "barrier",
    "dtype-mismatch": lambda step: step.op != "barrier",
    "layout-mismatch": lambda step: step.op in ("all_reduce", *ROOTED),
    "op-mismatch": lambda step: step.op in COLLECTIVES,
    "argument-mismatch": lambda step: step.op in ("all_reduce", *ROOTED),
    "missing-rank": lambda step: step.op in COLLECTIVES,
    "deadlock": lambda step: step.op == "send",
}


@dataclass(frozen=True)
class Step:
    op: str
    members: tuple[int, ...]
    """The group."""
    peer: int
    shape: tuple[int, int]
    dtype: str
    tag: int
    transposed: bool = False
    reduce_op: str = "SUM"


@dataclass(frozen=True)
class Program:
    groups: tuple[tuple[int, ...], ...]
    ranks: tuple[tuple[Step, ...], ...]


@st.composite
def programs(draw, most_ranks=4, most_steps=12):
    """Correct by construction: each rank does its part of one global sequence of operations."""
    size = draw(st.integers(2, most_ranks))
    subsets = st.sets(st.integers(0, size - 1), min_size=2).map(sorted).map(tuple)
    groups = tuple(dict.fromkeys([tuple(range(size)), *draw(st.lists(subsets, max_size=2))]))
    ranks = [[] for _ in range(size)]
    extras = draw(st.lists(st.sampled_from([*COLLECTIVES, "send"]), max_size=most_steps))
    for op in draw(st.permutations(["all_reduce", "send", *extras])):
        members = draw(st.sampled_from(groups))
        one, other, *_ = draw(st.permutations(members))
        shape = draw(st.tuples(st.integers(2, 4), st.integers(2, 4)))
        step = Step(
            op, members, other, shape, draw(st.sampled_from(["float32", "int64"])), draw(st.integers(0, 2))
        )
        if op == "send":
            ranks[one].append(step)
            ranks[other].append(replace(step, op="recv", peer=one))
        else:
            for rank in members:
                ranks[rank].append(step)
    return Program(groups, tuple(map(tuple, ranks)))


@st.composite
def faulty_programs(draw, code, **limits):
    program = draw(programs(**limits))
    places = [
        (r, n) for r, steps in enumerate(program.ranks) for n, step in enumerate(steps) if FAULTS[code](step)
    ]
    rank, index = draw(st.sampled_from(places))
    before, (step, *after) = program.ranks[rank][:index], program.ranks[rank][index:]
    steps = before if code == "missing-rank" else (*before, _spoil(step, code), *after)
    return replace(program, ranks=(*program.ranks[:rank], steps, *program.ranks[rank + 1 :]))


def _spoil(step, code):
    other_root = next(rank for rank in step.members if rank != step.peer)
    changes = {
        "shape-mismatch": {"shape": (step.shape[0] + 1, step.shape[1])},
        "dtype-mismatch": {"dtype": "int32"},
        "layout-mismatch": {"transposed": True},
        "op-mismatch": {"op": "barrier" if step.op == "all_reduce" else "all_reduce"},
        "argument-mismatch": {"peer": other_root} if step.op in ROOTED else {"reduce_op": "MAX"},
        "deadlock": {"tag": 9},
    }
    return replace(step, **changes[code])


def run(world, program):
    groups = {members: dist.new_group(list(members)) for members in program.groups}
    for step in program.ranks[world.rank]:
        group = groups[step.members]
        tensor = torch.ones(step.shape, dtype=getattr(torch, step.dtype), device=world.device)
        tensor = tensor.t().contiguous().t() if step.transposed else tensor
        if step.op == "barrier":
            dist.barrier(group)
        elif step.op == "all_reduce":
            dist.all_reduce(tensor, getattr(dist.ReduceOp, step.reduce_op), group)
        elif step.op == "all_gather_into_tensor":
            dist.all_gather_into_tensor(tensor.repeat(len(step.members), 1), tensor, group)
        elif step.op in ROOTED:
            getattr(dist, step.op)(tensor, step.peer, group=group)
        else:
            getattr(dist, step.op)(tensor, step.peer, group, step.tag)


def replay(program):
    """The events that each rank would publish on a backend whose calls all block, and who would finish."""
    done = [0] * len(program.ranks)
    while ready := next(filter(None, (_meeting(program, done, rank) for rank in range(len(done)))), None):
        for rank in ready:
            done[rank] += 1
    streams = []
    for steps, count in zip(program.ranks, done, strict=True):
        events = [comm.GroupUsed(str(members), "a group", members) for members in program.groups]
        for number, step in enumerate(steps[: count + 1]):
            events += [_event(number, step), comm.Stalled((comm.Wait((number,)),))]
        streams.append([comm.encode(event) for event in events])
    return streams, [count == len(steps) for steps, count in zip(program.ranks, done, strict=True)]


def _meeting(program, done, rank):
    def stream(of):
        step = next(iter(program.ranks[of][done[of] :]), None)
        if step is None or step.op in COLLECTIVES:
            return step and step.members
        return (step.members, step.tag, (of, step.peer) if step.op == "send" else (step.peer, of))

    if stream(rank) is None:
        return None
    step = program.ranks[rank][done[rank]]
    partners = step.members if step.op in COLLECTIVES else (rank, step.peer)
    return partners if all(stream(other) == stream(rank) for other in partners) else None


def _event(number, step):
    tensors = (comm.TensorInfo(step.dtype, step.shape, (1, step.shape[0]) if step.transposed else None),)
    return comm.CommEvent(
        number,
        0.0,
        str(step.members),
        "gloo",
        step.op,
        inputs=() if step.op in ("recv", "barrier") else tensors,
        outputs=tensors if step.op == "recv" else (),
        peer=step.peer if step.op in ("send", "recv", *ROOTED) else comm.NO_RANK,
        tag=step.tag if step.op in ("send", "recv") else 0,
        reduce_op=step.reduce_op if "reduce" in step.op else "",
    )
