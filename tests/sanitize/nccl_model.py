"""Generates programs of transfers and collectives, and says by simulation whether they would end on NCCL.

The model shares nothing with Rankwise. It keeps a queue of kernels and event waits for each
stream, and steps hosts and streams until nothing can move. The sanitizer instead searches a graph of calls.
"""

from collections import defaultdict, deque
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

STREAMS = 2


@dataclass(frozen=True)
class Step:
    kind: str
    """`all_reduce`, `transfers`, `wait`, `wait_stream` or `item`."""
    stream: int = 0
    group: int = 0
    is_async: bool = False
    transfers: tuple[tuple[str, int], ...] = ()
    """Each a direction and a peer."""
    is_batch: bool = False


@dataclass(frozen=True)
class Program:
    groups: tuple[tuple[int, ...], ...]
    ranks: tuple[tuple[Step, ...], ...]
    is_eager: bool


def generate(random):
    """Every call has its partners. Then some ranks' steps change places, which may or may not hang."""
    size = random.choice([2, 2, 3])
    groups = [tuple(range(size))] * 2 + [tuple(sorted(random.sample(range(size), 2)))]
    ranks = [[] for _ in range(size)]
    warmed = [group for group in range(len(groups)) if random.random() < 0.7]
    for _ in range(random.randint(2, 5)):
        _add_exchange(random, groups, ranks)
    for rank, steps in enumerate(ranks):
        for _ in range(random.randint(0, 3)):
            local = Step(random.choice(["wait", "wait_stream", "item"]), random.randrange(STREAMS))
            steps.insert(random.randint(0, len(steps)), local)
        if random.random() < 0.6 and steps:
            moved = steps.pop(random.randrange(len(steps)))
            steps.insert(random.randint(0, len(steps)), moved)
        steps[:0] = [Step("all_reduce", group=group) for group in warmed if rank in groups[group]]
    return Program(tuple(groups), tuple(map(tuple, ranks)), is_eager=random.random() < 0.25)


def _add_exchange(random, groups, ranks):
    group = random.randrange(len(groups))
    one, other = random.sample(groups[group], 2)
    shape = random.choice(["collective", "collective", "single", "single", "batch", "swap"])
    parts = {one: [("send", other)], other: [("recv", one)]}
    if shape == "swap":
        parts = {one: [("recv", other), ("send", other)], other: [("recv", one), ("send", one)]}
    for rank in groups[group] if shape == "collective" else parts:
        stream, is_async = random.randrange(STREAMS), random.random() < 0.6
        if shape == "collective":
            step = Step("all_reduce", stream, group, is_async)
        else:
            step = Step("transfers", stream, group, is_async, tuple(parts[rank]), shape != "single")
        ranks[rank].append(step)


def run(world, program):
    """On real ranks, which must not have a default group yet."""
    torch.accelerator.set_device_index(world.rank)
    dist.init_process_group("vccl", device_id=world.rank if program.is_eager else None)
    groups = [dist.new_group(list(members)) for members in program.groups]
    streams = [torch.Stream(world.device) for _ in range(STREAMS)]
    steps = program.ranks[world.rank]
    tensors = iter([torch.zeros(1, device=world.device) for _ in range(2 * len(steps))])
    kept, works = [], []
    torch.accelerator.synchronize()
    for step in steps:
        kept += (pair := [next(tensors), next(tensors)])
        with streams[step.stream]:
            if step.kind == "wait":
                _wait_for_all(works)
            elif step.kind == "wait_stream":
                streams[step.stream].wait_stream(streams[1 - step.stream])
            elif step.kind == "item":
                pair[0].item()
            elif step.kind == "all_reduce":
                work = dist.all_reduce(pair[0], group=groups[step.group], async_op=step.is_async)
                works += [work] if step.is_async else []
            else:
                started = _start_transfers(step, pair, groups[step.group])
                works += started if step.is_async else _wait_for_all(started)
    _wait_for_all(works)
    torch.accelerator.synchronize()


def _start_transfers(step, tensors, group):
    functions = {"send": dist.isend, "recv": dist.irecv}
    calls = [
        (functions[way], tensor, peer) for (way, peer), tensor in zip(step.transfers, tensors, strict=False)
    ]
    if step.is_batch:
        return dist.batch_isend_irecv([dist.P2POp(*call, group=group) for call in calls])
    return [start(tensor, peer, group=group) for start, tensor, peer in calls]


def _wait_for_all(works):
    while works:
        works.pop().wait()
    return []


@dataclass(eq=False)
class _Kernel:
    meetings: list = field(default_factory=list)
    """Each a name, and how many kernels must be running it at once."""
    after: list = field(default_factory=list)
    is_done: bool = False


class _Gpus:
    def __init__(self, program):
        self.program = program
        self.queues = defaultdict(deque)
        self.connected = defaultdict(set)
        self.counts = defaultdict(int)
        self.arrivals = defaultdict(set)

    def push(self, stream, **fields):
        self.queues[stream].append(kernel := _Kernel(**fields))
        return kernel

    def step(self):
        """A kernel at the head of its stream runs, and ends when each of its meetings is complete."""
        has_moved = False
        for queue in self.queues.values():
            if not queue or not all(earlier.is_done for earlier in queue[0].after):
                continue
            kernel = queue[0]
            for name, _ in kernel.meetings:
                has_moved |= kernel not in self.arrivals[name]
                self.arrivals[name].add(kernel)
            if all(len(self.arrivals[name]) == needed for name, needed in kernel.meetings):
                queue.popleft().is_done = has_moved = True
        return has_moved

    def host(self, rank):
        """Yields the conditions at which this rank's host blocks."""
        handles = []
        for step in self.program.ranks[rank]:
            stream = rank, step.stream
            if step.kind == "wait":
                self.push(stream, after=handles)
                handles = []
            elif step.kind == "wait_stream":
                self.push(stream, after=[self.push((rank, 1 - step.stream))])
            elif step.kind == "item":
                copy = self.push(stream)
                yield lambda copy=copy: copy.is_done
            else:
                kernel = yield from self.call(rank, step)
                if step.is_async:
                    handles.append(kernel)
                else:
                    self.push(stream, after=[kernel])

    def call(self, rank, step):
        members, communicator = self.program.groups[step.group], (step.group,)
        if step.kind == "transfers" and not step.is_batch and not self.program.is_eager:
            members = sorted([rank, step.transfers[0][1]])
            communicator = (step.group, *members)
        if not self.program.is_eager:
            self.connected[communicator].add(rank)
            yield lambda: len(self.connected[communicator]) == len(members)
        meetings = [] if step.transfers else [(self.numbered(rank, communicator), len(members))]
        for way, peer in step.transfers:
            route = (rank, peer) if way == "send" else (peer, rank)
            meetings.append((self.numbered(rank, (communicator, route)), 2))
        return self.push((rank, communicator), meetings=meetings, after=[self.push((rank, step.stream))])

    def numbered(self, rank, name):
        self.counts[rank, name] += 1
        return name, self.counts[rank, name]


def ends_on_nccl(program):
    gpus = _Gpus(program)
    hosts = {gpus.host(rank): lambda: True for rank in range(len(program.ranks))}
    has_moved = True
    while has_moved:
        has_moved = gpus.step()
        for host, may_go_on in list(hosts.items()):
            if may_go_on():
                has_moved = True
                hosts[host] = next(host, None)
                if hosts[host] is None:
                    del hosts[host]
    return not hosts and not any(gpus.queues.values())
