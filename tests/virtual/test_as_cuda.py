"""`virtual-cuda` runs code that names CUDA and NCCL, in processes of its own."""

import subprocess
import sys

import pytest
import torch

from rankwise._torch.cuda_disguise import built_for
from rankwise.virtual.availability import unavailable_reason

PROGRAM = """
import os, sys
import torch, torch._dynamo
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
import rankwise.virtual

rankwise.virtual.install(devices=2, memory="1GiB", as_cuda=True)
assert (torch.cuda.is_available(), torch.cuda.device_count(), dist.is_nccl_available()) == (True, 2, True)
assert torch.cuda.get_device_capability() == (8, 0) and torch.cuda.nccl.version() >= (2, 20)
assert not torch.cuda.is_initialized()


def train(wrap, device, seeds):
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 4)).to(device))
    optimizer = torch.optim.AdamW(model.parameters())
    inputs = torch.cat([torch.full((2, 4), seed + 1.0) for seed in seeds]).to(device)
    for _ in range(3):
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()
    return model(torch.ones(4, device=device)).cpu()


child = os.fork()
rank = int(child == 0)
torch.cuda.set_device(rank)
dist.init_process_group("nccl", f"file://{sys.argv[1]}", rank=rank, world_size=2, device_id=rank)
expected = train(lambda model: model, "cpu", [0, 1])
compiled = lambda model: torch.compile(nn.parallel.DistributedDataParallel(model), backend="aot_eager")
mesh = dist.init_device_mesh("cuda", (1, 2), mesh_dim_names=("replicate", "shard"))
for wrap in (compiled, lambda model: fully_shard(model, mesh=mesh)):
    torch.testing.assert_close(train(wrap, "cuda", [rank]), expected)

with torch.autocast("cuda"):
    half = torch.ones(2, 2, device="cuda", requires_grad=True) @ torch.ones(2, 2, device="cuda")
    (half.log_softmax(0) + half.softmax(0)).sum().backward()
    assert half.softmax(0).tolist() == [[0.5, 0.5]] * 2 and half.softmax(0).dtype == torch.float32
assert torch.cuda.max_memory_allocated() > 0
try:
    with torch.cuda.stream(torch.cuda.Stream()):
        half.detach().add_(1).sum()
    half.detach().zero_()
except RuntimeError as error:
    print(str(error).partition(":")[0])
dist.destroy_process_group()
if child:
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@pytest.mark.skipif(built_for() is not None, reason="virtual-cuda needs torch's CPU wheel")
def test_cuda_code_trains_and_is_still_checked(tmp_path):
    command = [sys.executable, "-c", PROGRAM, str(tmp_path / "store")]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=280, check=False)
    assert (ran.returncode, ran.stdout.split()) == (0, ["error[stream-race]"] * 2), ran.stderr


def test_a_cuda_wheel_is_refused(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert "install the CPU wheel" in unavailable_reason(as_cuda=True)


def test_a_build_that_fails_the_self_test_is_refused(monkeypatch, tmp_path):
    from rankwise.virtual import disguise

    monkeypatch.setattr(disguise, "_SELF_TEST", "import os; os.abort()")
    with pytest.raises(ValueError, match=r"failed its self-test .*exit status -6.*install the CPU wheel"):
        disguise.check_self_test(tmp_path / "library.so")
    assert not list(tmp_path.iterdir())
