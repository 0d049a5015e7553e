"""The cost of a test, beside torch's MultiProcessTestCase and `torchrun -m pytest`. About six minutes."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BODIES = """
import os
import pytest, torch, torch.distributed as dist
from torch import nn

def all_reduce():
    total = torch.ones(8)
    dist.all_reduce(total)
    assert total[0] == dist.get_world_size()

def point_to_point():
    value = torch.ones(8)
    dist.send(value, 1) if dist.get_rank() == 0 else dist.recv(value, 0)

def train(model):
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(4, 16)).sum().backward()
    optimizer.step()

def mesh():
    return dist.init_device_mesh("cpu", (2,))

def ddp():
    train(nn.parallel.DistributedDataParallel(nn.Linear(16, 16)))

def fsdp2():
    from torch.distributed.fsdp import fully_shard
    train(fully_shard(nn.Linear(16, 16), mesh=mesh()))

def sharded():
    from torch.distributed.tensor import Shard, distribute_tensor
    return distribute_tensor(torch.ones(8, 8), mesh(), [Shard(0)])

def dtensor():
    assert (sharded() * 2).full_tensor().sum() == 128

def checkpoint():
    import torch.distributed.checkpoint as dcp
    dcp.save({"weight": sharded()}, checkpoint_id="checkpoint")
    dcp.load({"weight": sharded()}, checkpoint_id="checkpoint")

EIGHT = [all_reduce, all_reduce, point_to_point, point_to_point, ddp, fsdp2, dtensor, checkpoint]
"""

RANKWISE = """
@pytest.mark.ranks({ranks}, reuse={reuse})
@pytest.mark.parametrize("body", {bodies})
def test_it(body):
    body()
"""

TORCHRUN = """
@pytest.fixture(scope="session", autouse=True)
def group():
    dist.init_process_group("gloo")
    yield
    dist.barrier()
    dist.destroy_process_group()

@pytest.mark.parametrize("body", EIGHT)
def test_it(body):
    body()
"""

MULTI_PROCESS = """
from torch.testing._internal.common_distributed import MultiProcessTestCase

class TestIt(MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        self._spawn_processes()

def body(self):
    dist.init_process_group("gloo", f"file://{{self.file_name}}", rank=self.rank, world_size=2)
    all_reduce()
    dist.destroy_process_group()

for index in range({tests}):
    setattr(TestIt, f"test_{{index}}", body)
"""

PEAK_MEMORY = """
import pathlib, resource

def pytest_unconfigure():
    pathlib.Path("peak").write_text(str(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))
"""

PYTEST = ["-m", "pytest", "-q", "-p", "no:cacheprovider"]
TORCHRUN_FLAGS = [
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]


def measure(tests: str, arguments: list[str]) -> tuple[float, float]:
    """The seconds of the whole command, and the pytest process's peak MiB."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_it.py").write_text(BODIES + tests)
        Path(folder, "conftest.py").write_text(PEAK_MEMORY)
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
        start = time.perf_counter()
        done = subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True)
        seconds = time.perf_counter() - start
        if done.returncode != 0:
            sys.exit(done.stdout.decode() + done.stderr.decode())
        return seconds, int(Path(folder, "peak").read_text()) / 1024


def rankwise(bodies: str, *, ranks: int = 2, reuse: bool = False, device: str = "cpu") -> tuple[float, float]:
    tests = RANKWISE.format(ranks=ranks, reuse=reuse, bodies=bodies)
    return measure(tests, [*PYTEST, f"--rankwise-device={device}"])


def each_further_test(few: int, many: int, **options: object) -> float:
    first, second = (rankwise(f"[all_reduce] * {count}", **options)[0] for count in (few, many))
    return (second - first) / (many - few)


def main() -> None:
    one, five = (measure(MULTI_PROCESS.format(tests=count), PYTEST)[0] for count in (1, 5))
    peer = (five - one) / 4
    print(f"one more test, MultiProcessTestCase  {peer * 1000:7.1f} ms")
    for name, cost in {
        "isolated, cpu": each_further_test(10, 210),
        "isolated, virtual": each_further_test(10, 210, device="virtual"),
        "reuse=True, cpu": each_further_test(10, 2010, reuse=True),
    }.items():
        print(f"one more test, {name:20}  {cost * 1000:7.1f} ms   1/{peer / cost:.0f}")

    rounds = [(measure(TORCHRUN, [*TORCHRUN_FLAGS, *PYTEST])[0], rankwise("EIGHT")[0]) for _ in range(3)]
    torchrun, ours = (sorted(times)[1] for times in zip(*rounds, strict=True))
    print(f"suite of eight: torchrun {torchrun:.1f} s, isolated {ours:.1f} s   {ours / torchrun:.2f}x")

    start_up, _ = rankwise("[all_reduce] * 3")
    for count in (100, 1000):
        seconds, memory = rankwise(f"[all_reduce] * {count}")
        each = (seconds - start_up) / (count - 3)
        print(f"{count:5} tests: {each * 1000:.1f} ms each, parent {memory:.0f} MiB")
    print(f"one more test on 16 ranks: {each_further_test(3, 13, ranks=16) * 1000:.0f} ms")


if __name__ == "__main__":
    main()
