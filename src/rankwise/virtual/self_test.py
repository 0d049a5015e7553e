"""Tries, in a process of its own, each place where `virtual-cuda` reaches into torch."""

import copy

import torch
import torch.distributed as dist

from rankwise.devices.profile import CUDA
from rankwise.virtual import installation


def main() -> None:
    installation.register(CUDA, devices=2, capacity=2**30)
    for check in (_tensors, _streams, _storages, _training):
        if not check():
            raise SystemExit(f"wrong results from {check.__name__[1:]}")
    print("passed")


def _tensors() -> bool:
    values = torch.arange(4.0).cuda(1)
    torch.cuda.manual_seed_all(0)
    with torch.autocast("cuda"):
        square = torch.rand(2, 2, device="cuda") @ torch.eye(2, device="cuda")
    is_counted = torch.cuda.memory_allocated(1) > 0
    return values.sum().item() == 6 and square.dtype == torch.float16 and is_counted


def _streams() -> bool:
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        host = torch.ones(2, device="cuda").to("cpu", non_blocking=True)
    side.synchronize()
    return host.is_pinned() and host.tolist() == [1, 1]


def _storages() -> bool:
    storage = copy.deepcopy(torch.ones(2, device="cuda")).untyped_storage()
    storage.resize_(0)
    return storage.device.type == "cuda" and storage.nbytes() == 0


def _training() -> bool:
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    layer = torch.nn.Linear(2, 1).cuda()
    model = torch.nn.parallel.DistributedDataParallel(layer, device_ids=[0])
    for _ in range(2):
        model(torch.ones(1, 2)).sum().backward()
    dist.destroy_process_group()
    return layer.weight.grad is not None and layer.weight.grad.tolist() == [[2, 2]]
