"""What NCCL does with each layout, dtype and reduction, and where the virtual device predicts otherwise.

    python benchmarks/gpu/calls.py record cuda real.json
    python benchmarks/gpu/calls.py record virtual-cuda virtual.json
    python benchmarks/gpu/calls.py compare real.json virtual.json

A trial's outcome is that the call was refused, or else the whole memory beneath its tensors afterwards. Two
ranks share a GPU if there is only one. The lists that only a root has are tried on one rank, since a refusal
would leave its peer waiting.
"""

import collections
import functools
import itertools
import json
import sys
import warnings
import zlib
from pathlib import Path

import torch
import torch.distributed as dist

from rankwise.config.settings import Settings
from rankwise.session.device_choice import find, with_room_for
from rankwise.session.drivers.spawn import returned_values, run_on_fresh_ranks
from rankwise.session.job import Job
from rankwise.session.rank.function import FunctionTask

LAYOUTS = {
    "contiguous": (8, 4, 2, 1),
    "channels-last": (8, 1, 4, 2),
    "transposed": (8, 4, 1, 2),
    "gaps": (16, 8, 4, 2),
    "expanded": (4, 2, 1, 0),
}
# Those that NCCL lacks come last. After it has refused one in a transfer, its calls move nothing.
DTYPES = (
    *("float64", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "int64", "int32"),
    *("int8", "uint8", "bool", "complex64", "float8_e8m0fnu", "int16", "uint64", "uint32", "uint16"),
)
REDUCTIONS = ("SUM", "AVG", "PRODUCT", "MIN", "MAX", "BOR")


class Tensors:
    """Makes a trial's tensors, each in memory that is large enough for a backend that ignores strides."""

    def __init__(self, device, source="contiguous", target="contiguous", dtype="float32"):
        self.device, self.dtype = device, getattr(torch, dtype)
        self.source = functools.partial(self._make, source)
        self.target = functools.partial(self._make, target)
        self.memory = []

    def _make(self, layout, parts=1):
        values = (torch.arange(128) + 3 * dist.get_rank() + len(self.memory)) % 11
        self.memory.append(values.to(self.dtype).to(self.device))
        return self.memory[-1].as_strided((2 * parts, 2, 2, 2), LAYOUTS[layout])

    def digest(self):
        return zlib.crc32(
            b"".join(memory.view(torch.uint8).cpu().numpy().tobytes() for memory in self.memory)
        )


def each(make):
    return [make() for _ in range(dist.get_world_size())]


def whole(make):
    return make(dist.get_world_size())


def on_root(make):
    return each(make) if dist.get_rank() == 0 else None


def transfer(made):
    if dist.get_rank() == 0:
        dist.send(made.source(), 1)
    else:
        dist.recv(made.source(), 0)


def coalesced(name, *arguments):
    results = getattr(torch.ops._c10d_functional, name)(*arguments, dist.group.WORLD.group_name)
    return [torch.ops._c10d_functional.wait_tensor(result).contiguous().flatten() for result in results]


IN_PLACE = {
    "broadcast": lambda made: dist.broadcast(made.source(), 0),
    "all_reduce": lambda made, **op: dist.all_reduce(made.source(), **op),
    "reduce": lambda made, **op: dist.reduce(made.source(), 0, **op),
    "all_reduce_coalesced": lambda made, **op: dist.all_reduce_coalesced(each(made.source), **op),
    "send": transfer,
    "functional all_reduce": lambda made: made.memory.extend(
        coalesced("all_reduce_coalesced", each(made.source), "sum")
    ),
    "functional all_gather": lambda made: made.memory.extend(
        coalesced("all_gather_into_tensor_coalesced", each(made.source), 2)
    ),
    "functional reduce_scatter": lambda made: made.memory.extend(
        coalesced("reduce_scatter_tensor_coalesced", each(made.source), "sum", 2)
    ),
}
WITH_TARGET = {
    "all_gather": lambda made: dist.all_gather(each(made.target), made.source()),
    "all_gather_into_tensor": lambda made: dist.all_gather_into_tensor(whole(made.target), made.source()),
    "reduce_scatter": lambda made, **op: dist.reduce_scatter(made.target(), each(made.source), **op),
    "reduce_scatter_tensor": lambda made, **op: dist.reduce_scatter_tensor(
        made.target(), whole(made.source), **op
    ),
    "all_to_all": lambda made: dist.all_to_all(each(made.target), each(made.source)),
    "all_to_all_single": lambda made: dist.all_to_all_single(whole(made.target), whole(made.source)),
}
ROOTED = {
    "gather": lambda made: dist.gather(made.source(), on_root(made.target), dst=0),
    "scatter": lambda made: dist.scatter(made.target(), on_root(made.source), src=0),
}
REDUCING = ("all_reduce", "reduce", "all_reduce_coalesced", "reduce_scatter", "reduce_scatter_tensor")


def trials(size):
    """Each is a call's name, the arguments of `Tensors`, and a reduction."""
    for name in ROOTED if size == 1 else WITH_TARGET:
        for source, target in itertools.product(LAYOUTS, LAYOUTS):
            yield name, {"source": source, "target": target}, None
    if size == 1:
        return
    for name, source in itertools.product(IN_PLACE, LAYOUTS):
        yield name, {"source": source}, None
    for dtype, name in itertools.product(DTYPES, IN_PLACE | WITH_TARGET | ROOTED):
        if not name.startswith("functional"):
            for reduction in REDUCTIONS if name in REDUCING else [None]:
                yield name, {"dtype": dtype}, reduction


def try_all(world):
    warnings.simplefilter("ignore")
    outcomes = {}
    for name, kind, reduction in trials(world.size):
        made = Tensors(world.device, **kind)
        options = {"op": getattr(dist.ReduceOp, reduction)} if reduction else {}
        try:
            (IN_PLACE | WITH_TARGET | ROOTED)[name](made, **options)
            outcome = f"gives {made.digest()}"
        except (RuntimeError, ValueError, TypeError) as error:
            outcome = f"raises {str(error)[:100]}"
        outcomes[f"{name}: {' '.join([*kind.values(), reduction or ''])}".strip()] = outcome
    return outcomes


def record(name, path):
    outcomes = collections.defaultdict(list)
    for size in (1, 2):
        device = with_room_for(find(name, Settings()), size)
        job = Job(FunctionTask.of(try_all), device, size, backend="nccl", sanitize=False, timeout=80)
        result = run_on_fresh_ranks(job)
        for of_rank in returned_values(result):
            for trial, outcome in of_rank.items():
                outcomes[trial].append(outcome)
        Path(path).write_text(json.dumps(outcomes))


def compare(real_path, virtual_path):
    real, virtual = (json.loads(Path(path).read_text()) for path in (real_path, virtual_path))
    agreeing = 0
    for trial, there in real.items():
        here = virtual[trial]
        if there == here or all(outcome.startswith("raises") for outcome in there + here):
            agreeing += 1
        else:
            print(f"{trial}: NCCL {there[-1]}; the virtual device {here[-1]}")
    print(f"{agreeing} of {len(real)} agree")


if __name__ == "__main__":
    if len(sys.argv) != 4 or sys.argv[1] not in ("record", "compare"):
        sys.exit(__doc__)
    {"record": record, "compare": compare}[sys.argv[1]](*sys.argv[2:])
