"""Small programs with one fault each. The argument names the function to run.

The canary runs a copy of this file, because no finding points into Rankwise's own folder.
"""

import os
import sys

import torch
import torch.distributed as dist

import rankwise.memory


def rank_failed() -> None:
    raise ValueError("planted")


def non_dense() -> None:
    dist.init_process_group("gloo")
    dist.all_reduce(torch.ones(4, 4)[:, 0])


def dtype_mismatch() -> None:
    dist.init_process_group("gloo")
    dtypes = (torch.float32, torch.int32)
    dist.broadcast(torch.ones(4, dtype=dtypes[dist.get_rank()]), 0)


def deadlock() -> None:
    dist.init_process_group("gloo")
    dist.recv(torch.ones(4), 1 - dist.get_rank())


def buffer_race() -> None:
    dist.init_process_group("gloo")
    total = torch.ones(4)
    work = dist.all_reduce(total, async_op=True)
    total.add_(1)
    assert work is not None
    work.wait()


def lost_gradient() -> None:
    dist.init_process_group("gloo")
    features = torch.ones(2, requires_grad=True) * 2
    pool = [torch.empty(2), torch.empty(2)]
    with torch.no_grad():
        dist.all_gather(pool, features)
    scale = torch.ones((), requires_grad=True)
    (torch.cat(pool) * scale).sum().backward()


def stream_race() -> None:
    device = _own_device()
    with torch.Stream(device):
        values = torch.ones(4, device=device)
    values.add_(1)


def host_race() -> None:
    on_host = torch.ones(4, device=_own_device()).to("cpu", non_blocking=True)
    on_host.sum()


def out_of_memory() -> None:
    torch.empty(2**60, dtype=torch.uint8)


def over_budget() -> None:
    device = _own_device()
    with rankwise.memory.track("1KiB", device=device):
        torch.ones(4096, device=device)


def _own_device() -> torch.device:
    if sys.argv[2] == "cpu":
        return torch.device("cpu")
    torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    return torch.device(sys.argv[2], torch.accelerator.current_device_index())


if __name__ == "__main__":
    globals()[sys.argv[1]]()
