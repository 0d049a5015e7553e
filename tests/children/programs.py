"""Programs that start their own ranks. They fork, which spares each rank the import of torch."""

import textwrap

PRELUDE = """\
import multiprocessing, os, signal, subprocess, sys, tempfile, time
import torch, torch.distributed as dist

os.environ["GLOO_SOCKET_IFNAME"] = "lo"

def as_rank(function, rank, size, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
    function(rank)

def start_world(function, size=2):
    store = tempfile.mktemp(dir=os.path.dirname(__file__))
    fork = multiprocessing.get_context("fork")
    workers = [fork.Process(target=as_rank, args=(function, rank, size, store)) for rank in range(size)]
    for worker in workers:
        worker.start()
    return workers

def join(workers):
    for worker in workers:
        worker.join()
    return max(abs(worker.exitcode) for worker in workers)

def agree(rank):
    dist.all_reduce(torch.ones(2))
    dist.barrier()

def mix_dtypes(rank):
    dist.all_reduce(torch.ones(2, dtype=[torch.float32, torch.int32][rank]))  # mixed
    dist.barrier()

def both_receive(rank):
    dist.recv(torch.ones(1), 1 - rank)  # stuck

"""


def program(source):
    return PRELUDE + textwrap.dedent(source)
