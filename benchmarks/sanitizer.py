"""What the communication sanitizer costs, beside plain torchrun and TORCH_DISTRIBUTED_DEBUG=DETAIL.

    python benchmarks/sanitizer.py [speed] [matching] [memory] [--rounds N] [--calls N]

`speed` runs the same two gloo ranks under each launcher in turn and takes the median of the rounds.
`matching` replays recorded events as 1,024 ranks. `memory` makes a million calls, which takes minutes.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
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
    "--nproc-per-node",
    "2",
    "--local-addr",
    "127.0.0.1",
]
RANKWISE = [sys.executable, "-m", "rankwise", "run", "-n", "2", "--device", "cpu"]
WARM_UP = 10
MARK = "result: "


def make_step(workload):
    import torch
    import torch.distributed as dist
    from torch import nn
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    if workload == "all_reduce":
        small = torch.zeros(8)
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


def tell(result):
    if os.environ["RANK"] == "0":
        print(MARK + json.dumps(result), flush=True)


def time_workloads():
    for workload in WORKLOADS:
        step, samples = make_step(workload), []
        repeats = 100 if workload == "all_reduce" else 1
        for _ in range(WARM_UP + 20):
            wall, cpu = time.perf_counter(), time.process_time()
            for _ in range(repeats):
                step()
            samples.append((time.perf_counter() - wall, time.process_time() - cpu))
        tell({workload: [seconds / repeats for seconds in medians(samples[WARM_UP:])]})


def medians(samples):
    return [statistics.median(column) for column in zip(*samples, strict=True)]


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

    from rankwise.session.probe import RankProbe

    events, publish = [], RankProbe.publish
    RankProbe.publish = lambda probe, event: (events.append(event), publish(probe, event))
    make_step("FSDP2 step")()
    dist.all_gather_object([None, None], "loss")
    dist.broadcast(torch.zeros(3), 0)
    dist.barrier()
    tell({"events": [event.hex() for event in events]})


def as_rank(job, calls):
    import torch.distributed as dist

    dist.init_process_group("gloo")
    {"speed": time_workloads, "memory": lambda: watch_memory(calls), "record": record_events}[job]()
    dist.barrier()
    dist.destroy_process_group()


def launch(launcher, *arguments, **variables):
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **variables}
    command = [*launcher, __file__, "--as-rank", *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if (done.returncode and not variables) or "instrument-crashed" in done.stdout + done.stderr:
        sys.exit(done.stdout + done.stderr)
    told = [json.loads(line.partition(MARK)[2]) for line in done.stdout.splitlines() if MARK in line]
    return {name: value for result in told for name, value in result.items()}


def speed(options):
    runs = {"torchrun": [], "rankwise run": [], "DETAIL": []}
    for round_number in range(options.rounds):
        runs["torchrun"].append(launch(TORCHRUN, "speed"))
        runs["rankwise run"].append(launch(RANKWISE, "speed"))
        if round_number == 0:
            runs["DETAIL"].append(launch(TORCHRUN, "speed", TORCH_DISTRIBUTED_DEBUG="DETAIL"))
    for workload in WORKLOADS:
        wall, cpu = medians(run[workload] for run in runs["torchrun"])
        print(f"{workload}: torchrun takes {wall * 1e3:.3f} ms ({cpu * 1e3:.3f} ms of a rank's CPU time)")
        for name in ("rankwise run", "DETAIL"):
            found = medians(run[workload] for run in runs[name] if workload in run)
            ratios = f"{found[0] / wall:.2f}× ({found[1] / cpu:.2f}×)" if found else "crashed"
            print(f"  {name:13} {ratios}")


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
    parts = {"speed": speed, "matching": matching, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["speed", "matching"], help="default: speed matching")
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
