"""Tries, in a process of its own, each place where a disguise reaches into torch."""

import copy
import sys

import torch
import torch.distributed as dist

from rankwise.devices.profile import profile_of_kind
from rankwise.virtual import installation


def main() -> None:
    kind = sys.argv[1]
    installation.register(profile_of_kind(kind), devices=2, capacity=2**30)
    for check in (_tensors, _streams, _storages, _training):
        if not check(kind):
            raise SystemExit(f"wrong results from {check.__name__[1:]}")
    print("passed")


def _tensors(kind: str) -> bool:
    values = torch.arange(4.0).to(f"{kind}:1")
    torch.get_device_module(kind).manual_seed_all(0)
    with torch.autocast(kind):
        square = torch.rand(2, 2, device=kind) @ torch.eye(2, device=kind)
    is_counted = torch.get_device_module(kind).memory_allocated(1) > 0
    return values.sum().item() == 6 and square.dtype == torch.float16 and is_counted


def _streams(kind: str) -> bool:
    side = torch.get_device_module(kind).Stream()
    with torch.get_device_module(kind).stream(side):
        host = torch.ones(2, device=kind).to("cpu", non_blocking=True)
    side.synchronize()
    return host.is_pinned() and host.tolist() == [1, 1]


def _storages(kind: str) -> bool:
    storage = copy.deepcopy(torch.ones(2, device=kind)).untyped_storage()
    storage.resize_(0)
    return storage.device.type == kind and storage.nbytes() == 0


def _training(kind: str) -> bool:
    dist.init_process_group(profile_of_kind(kind).backend, store=dist.HashStore(), rank=0, world_size=1)
    layer = torch.nn.Linear(2, 1).to(kind)
    model = torch.nn.parallel.DistributedDataParallel(layer, device_ids=[0])
    for _ in range(2):
        model(torch.ones(1, 2)).sum().backward()
    dist.destroy_process_group()
    return layer.weight.grad is not None and layer.weight.grad.tolist() == [[2, 2]]
