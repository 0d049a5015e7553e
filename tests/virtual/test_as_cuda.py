"""`virtual-cuda` runs code that names CUDA and NCCL."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from rankwise._torch.device.disguise import built_for
from rankwise.config.settings import Settings
from rankwise.devices.profile import CUDA
from rankwise.session.device_choice import DeviceUnavailable, choose
from rankwise.virtual import disguise
from rankwise.virtual.availability import unavailable_reason
from tests.support import run_on_ranks
from tests.virtual.test_training import batch, make_model, on_one_cpu, sharded, train

needs_cpu_or_cuda_wheel = pytest.mark.skipif(
    built_for() not in (None, "CUDA"), reason="torch is for ROCm or XPU"
)


def passes(program, **options):
    ran = run_on_ranks(program, device="virtual-cuda", **options)
    assert not ran.findings, ran


@needs_cpu_or_cuda_wheel
def test_it_is_marked_and_never_taken_for_a_gpu():
    assert str(choose("virtual-cuda", 2, Settings())).endswith(
        "(nccl): the virtual device posing as CUDA, not a GPU"
    )

    def program():
        assert (torch.cuda.is_available(), torch.cuda.device_count(), dist.is_nccl_available()) == (
            True,
            2,
            True,
        )
        assert torch.cuda.get_device_capability() == (8, 0)
        assert torch.cuda.nccl.version() >= (2, 20)
        assert not torch.cuda.is_initialized()
        assert not choose("auto", 1, Settings()).device.is_real
        with pytest.raises(DeviceUnavailable, match="no cuda device"):
            choose("cuda", 1, Settings())

    passes(program, ranks=1, init=False)


@needs_cpu_or_cuda_wheel
def test_ddp_and_fsdp2_match_the_cpu():
    def program(world):
        torch.cuda.set_device(world.rank)
        dist.init_process_group("nccl", device_id=world.rank)
        mesh = dist.init_device_mesh("cuda", (1, 2), mesh_dim_names=("replicate", "shard"))
        replicated = nn.parallel.DistributedDataParallel(make_model().cuda(), device_ids=[world.rank])
        for model in (torch.compile(replicated, backend="aot_eager"), sharded(mesh=mesh)):
            torch.testing.assert_close(train(model, batch(world.rank).cuda()), on_one_cpu())
        assert torch.cuda.max_memory_allocated() > 0

    passes(program, init=False)


@needs_cpu_or_cuda_wheel
def test_autocast():
    def program():
        weight = torch.ones(2, 2, device="cuda", requires_grad=True)
        with torch.autocast("cuda"):
            half = weight @ weight
            shares = half.softmax(0)
            (shares + half.log_softmax(0)).sum().backward()
        assert (half.dtype, shares.dtype, shares.tolist()) == (torch.float16, torch.float32, [[0.5, 0.5]] * 2)
        assert weight.grad.abs().max() < 1e-3

    passes(program, ranks=1)


@needs_cpu_or_cuda_wheel
def test_races_are_still_found():
    def program():
        values = torch.ones(2).cuda()
        with torch.cuda.stream(torch.cuda.Stream()):
            values.add_(1)
        values.sum()

    assert run_on_ranks(program, ranks=1, device="virtual-cuda").codes == ["stream-race"]


def test_a_rocm_wheel_is_refused(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert "install the CPU wheel with `pip install" in unavailable_reason(CUDA)


def test_a_build_that_fails_the_self_test_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(disguise, "_SELF_TEST", "import os; os.abort()")
    with pytest.raises(ValueError, match=r"failed its self-test .*exit status -6.*install the CPU wheel"):
        disguise.check_self_test(tmp_path / "library.so", CUDA)
    assert not list(tmp_path.iterdir())


@needs_cpu_or_cuda_wheel
def test_ctc_loss_does_without_cudnn():
    def program():
        scores, targets = torch.randn(6, 2, 4).log_softmax(2), torch.tensor([[1, 2], [3, 3]])
        for lengths in (([6, 6], [2, 2]), (torch.tensor([6, 6]), torch.tensor([2, 2]))):
            loss = nn.functional.ctc_loss(scores.cuda(), targets.cuda(), *lengths)
            assert loss.item() == nn.functional.ctc_loss(scores, targets, *lengths).item()

    passes(program, ranks=1)
