"""What the communication sanitizer costs, beside plain torchrun and TORCH_DISTRIBUTED_DEBUG=DETAIL.

    python benchmarks/sanitizer.py [speed] [call] [matching] [memory] [--rounds N] [--calls N]

`speed` keeps two gloo ranks alive under each launcher and lets them take turns, so that a machine whose
speed drifts slows all alike. A figure is the median of the turns' ratios to torchrun.
`call` gives the calling thread's processor time for a small all_reduce on one rank, in the same way. Its
floor is a dispatcher kernel in Python that only passes the call on.
`matching` replays recorded events as 1,024 ranks. `memory` makes a million calls, which takes minutes.
"""

import argparse
import contextlib
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec

from rankwise.records import comm
from rankwise.sanitize.matching import Matcher

WORKLOADS = ("all_reduce", "DDP step", "FSDP2 step")
TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--nproc-per-node=2",
    "--local-addr=127.0.0.1",
]
RANKWISE = [sys.executable, "-m", "rankwise", "run", "-n", "2", "--device", "cpu"]
CONTENDERS = {
    "torchrun": (TORCHRUN, {}),
    "rankwise run": (RANKWISE, {}),
    "with --no-sanitize": ([*RANKWISE, "--no-sanitize"], {}),
    "rankwise exec": ([*RANKWISE[:3], "exec", "--device", "cpu", "--", *TORCHRUN], {}),
    "DETAIL": (TORCHRUN, {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}),
}
ALONE = [*TORCHRUN[:4], "--nproc-per-node=1", TORCHRUN[5]]
RANKWISE_ALONE = [*RANKWISE[:4], "-n", "1", "--device"]
CONTENDERS_ALONE = {
    "torchrun": (ALONE, {}),
    "the floor": (ALONE, {"EMPTY_KERNEL": "1"}),
    "rankwise run": ([*RANKWISE_ALONE, "cpu"], {}),
    "with --no-sanitize": ([*RANKWISE_ALONE, "cpu", "--no-sanitize"], {}),
}
CONTENDERS_ON_VIRTUAL = {
    "virtual, --no-sanitize": ([*RANKWISE_ALONE, "virtual", "--no-sanitize"], {"DEVICE": "virtual"}),
    "the floor": ([*RANKWISE_ALONE, "virtual", "--no-sanitize"], {"DEVICE": "virtual", "EMPTY_KERNEL": "1"}),
    "virtual": ([*RANKWISE_ALONE, "virtual"], {"DEVICE": "virtual"}),
}
WARM_UP, TURNS = 3, 20
MARK = "result: "


def make_step(workload):
    import torch
    import torch.distributed as dist
    from torch import nn
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    if workload == "all_reduce":
        small = torch.zeros(8, device=os.environ.get("DEVICE", "cpu"))
        return lambda: dist.all_reduce(small)
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True) for _ in range(4)))
    if workload == "DDP step":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(4, 64, 128)

    def step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def add_empty_kernel():
    import torch

    overload = torch.ops.c10d.allreduce_.default
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    redispatch = overload._handle.redispatch_boxed
    library = torch.library.Library("c10d", "IMPL")
    library.impl(
        overload, lambda keys, *args: redispatch(keys & below, *args), "BackendSelect", with_keyset=True
    )
    return library


def tell(result):
    if os.environ["RANK"] == "0":
        print(MARK + json.dumps(result), flush=True)


def take_turns():
    """Time each workload that is named on this rank's FIFO."""
    step_of = functools.cache(make_step)
    clock = time.thread_time if os.environ["WORLD_SIZE"] == "1" else time.perf_counter
    _library = add_empty_kernel() if "EMPTY_KERNEL" in os.environ else None
    with Path(os.environ["TURNS"], os.environ["RANK"]).open() as turns:
        for workload in map(str.strip, turns):
            step, repeats = step_of(workload), 100 if workload == "all_reduce" else 3
            step()
            started = clock()
            for _ in range(repeats):
                step()
            tell({workload: (clock() - started) / repeats})


def resident_mebibytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def watch_memory(calls):
    import torch
    import torch.distributed as dist

    small = torch.zeros(8)
    supervisor = Path(f"/proc/{os.getppid()}/stat").read_text().rpartition(")")[2].split()[1]
    for call in range(1, calls + 1):
        if call % 2:
            dist.all_reduce(small, async_op=True).wait()
        else:
            (dist.recv if dist.get_rank() else dist.send)(small, 1 - dist.get_rank())
        if call in (calls // 10, calls):
            tell({call: [resident_mebibytes(os.getpid()), resident_mebibytes(supervisor)]})


def record_events():
    """What the sanitizer publishes for a mixed step, as the bytes that it sends."""
    import torch
    import torch.distributed as dist

    from rankwise.sanitize.capture.outlet import Outlet

    events, publish = [], Outlet.publish
    Outlet.publish = lambda outlet, event: (events.append(comm.encode(event)), publish(outlet, event))
    make_step("FSDP2 step")()
    dist.all_gather_object([None, None], "loss")
    dist.broadcast(torch.zeros(3), 0)
    dist.barrier()
    tell({"events": [event.hex() for event in events]})


def as_rank(job, calls):
    import torch.distributed as dist

    dist.init_process_group("vccl" if "DEVICE" in os.environ else "gloo")
    {"speed": take_turns, "memory": lambda: watch_memory(calls), "record": record_events}[job]()
    dist.barrier()
    dist.destroy_process_group()


def start(launcher, *arguments, **variables):
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **variables}
    command = [*launcher, __file__, "--as-rank", *arguments]
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def results(job):
    for line in job.stdout:
        if "instrument-crashed" in line:
            sys.exit(line)
        if MARK in line:
            yield json.loads(line.partition(MARK)[2])
        else:
            sys.stderr.write(line)
    if job.wait():
        sys.exit(f"{job.args} failed")


def launch(launcher, *arguments):
    with start(launcher, *arguments) as job:
        return {name: value for result in results(job) for name, value in result.items()}


@contextlib.contextmanager
def timer(launcher, variables, size=2):
    """A function that gives the seconds of a workload on the launcher's waiting ranks."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        fifos = [Path(folder, rank) for rank in map(str, range(size))]
        for fifo in fifos:
            os.mkfifo(fifo)
        told = results(stack.enter_context(start(launcher, "speed", TURNS=folder, **variables)))
        ranks = [stack.enter_context(fifo.open("w")) for fifo in fifos]

        def seconds(workload):
            for rank in ranks:
                print(workload, file=rank, flush=True)
            return next(told)[workload]

        yield seconds
        for rank in ranks:
            rank.close()
        list(told)


def one_round():
    with contextlib.ExitStack() as stack:
        timers = {name: stack.enter_context(timer(*how)) for name, how in CONTENDERS.items()}
        for workload in WORKLOADS:
            # Under DETAIL, torch 2.13's DDP ends in a segmentation fault on gloo.
            names = [name for name in timers if name != "DETAIL" or workload == "all_reduce"]
            turns = [{name: timers[name](workload) for name in names} for _ in range(WARM_UP + TURNS)]
            yield workload, turns[WARM_UP:]


def speed(options):
    rounds = [dict(one_round()) for _ in range(options.rounds)]
    for workload in WORKLOADS:
        turns = [turn for one in rounds for turn in one[workload]]
        print_ratios(workload, turns)


def print_ratios(title, turns):
    peer, *others = turns[0]
    print(f"{title}: {peer} takes {statistics.median(turn[peer] for turn in turns) * 1e6:,.1f} µs")
    for name in others:
        low, middle, high = statistics.quantiles(turn[name] / turn[peer] for turn in turns)
        print(f"  {name:20} {middle:.2f}× (quartiles {low:.2f} and {high:.2f})")


def call(options):
    for contenders in (CONTENDERS_ALONE, CONTENDERS_ON_VIRTUAL):
        with contextlib.ExitStack() as stack:
            timers = {name: stack.enter_context(timer(*how, size=1)) for name, how in contenders.items()}
            count = WARM_UP + options.rounds * TURNS
            turns = [{name: timers[name]("all_reduce") for name in timers} for _ in range(count)]
        print_ratios("One call's processor time", turns[WARM_UP:])


def matching(_options, ranks=1024):
    recorded = [comm.decode(bytes.fromhex(event)) for event in launch(RANKWISE, "record")["events"]]
    groups = [comm.encode(event) for event in recorded if isinstance(event, comm.GroupUsed)]
    calls = [event for event in recorded if isinstance(event, comm.CommEvent) and event.op != "new_group"]
    for size, steps in [(ranks // 4, 8), (ranks, 2), (ranks, 8), (ranks, 32)]:
        batches = [
            [
                comm.encode(msgspec.structs.replace(call, id=step * len(calls) + n))
                for n, call in enumerate(calls)
            ]
            for step in range(steps)
        ]
        matcher, started, findings = Matcher(size), time.process_time(), []
        for now, batch in enumerate([groups, *batches]):
            for rank in range(size):
                matcher.receive(rank, batch)
            findings += matcher.poll(now)
        seconds, count = time.process_time() - started, size * steps * len(calls)
        if findings or matcher.leaked():
            sys.exit(f"the replay did not match: {findings}")
        print(f"matching {size:5} ranks, {count:8,} events: {seconds / count * 1e6:.1f} µs an event")


def memory(options):
    for calls, (rank, supervisor) in launch(RANKWISE, "memory", "--calls", str(options.calls)).items():
        print(f"after {int(calls):9,} calls: rank {rank:.1f} MiB, supervisor {supervisor:.1f} MiB")


def main():
    parts = {"speed": speed, "call": call, "matching": matching, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "parts", nargs="*", default=["speed", "call", "matching"], help="default: all but memory"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--as-rank", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_rank:
        as_rank(options.as_rank, options.calls)
        return
    if unknown := set(options.parts) - set(parts):
        parser.error(f"unknown part {min(unknown)!r}")
    for part in options.parts:
        parts[part](options)


if __name__ == "__main__":
    main()
