import os
import socket

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

KIND = torch.accelerator.current_accelerator().type


def work(rank, port):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.accelerator.set_device_index(rank)
    dist.init_process_group(dist.get_default_backend_for_device(KIND), rank=rank, world_size=2)
    total = torch.ones(1, device=KIND)
    dist.all_reduce(total)
    with open("sums.txt", "a") as file:
        print(total.device, total.item(), file=file)
    dist.barrier()
    dist.destroy_process_group()


def test_spawn():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    mp.spawn(work, (port,), nprocs=torch.accelerator.device_count())


if __name__ == "__main__":
    test_spawn()
