"""A part of the suite in torch's wheel. benchmarks/existing_suites.py runs all of it."""

import pytest
import torch

from tests.harnesses.samples import run_sample

GLOO = {
    "test_get_rank": "passed",
    "test_all_reduce_sum": "passed",
    "test_all_gather_object_subgroup": "passed",
    "test_batch_isend_irecv_gloo": "passed",
    "test_send_recv_any_source": "passed",
    "test_DistributedDataParallelCPU": "passed",
    "test_monitored_barrier_failure_order": "skipped",
    "test_all_reduce_sum_cuda": "skipped",
}
NCCL = {
    "test_all_reduce_sum_cuda": "passed",
    "test_all_gather_object_default_pg": "passed",
    "test_send_recv_nccl": "passed",
    "test_ddp_new_tensor_in_fwd": "passed",
    "test_ddp_buffer_hook_allreduce_return_future": "failed",  # A real race, as its own comment says.
    "test_all_reduce_sum": "skipped",
}
ON_A_CPU_WHEEL = pytest.mark.skipif(bool(torch.version.cuda), reason="virtual-cuda needs torch's CPU wheel")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "backend", "size", "expected"),
    [
        pytest.param("cpu", "gloo", 3, GLOO, id="gloo"),
        pytest.param("virtual-cuda", "nccl", 2, NCCL, id="nccl", marks=ON_A_CPU_WHEEL),
    ],
)
def test_verdicts(tmp_path, device, backend, size, expected):
    run = run_sample(
        tmp_path,
        *(f"test_it.py::Wheel::{name}" for name in expected),
        files={"test_it.py": "torch_wheel.py"},
        device=device,
        environment={"BACKEND": backend, "WORLD_SIZE": str(size)},
    )
    assert run.statuses == {f"Wheel::{name}": status for name, status in expected.items()}
