"""Probes that fail in each way that a backend can."""

import atexit
import os

import torch.distributed as dist

from rankwise.devices.conformance.place import expect


def abort(place):
    if place.rank == 1:
        os.abort()
    dist.barrier()


def leave(place):
    if place.rank == 1:
        os._exit(0)


def abort_at_exit(place):
    atexit.register(os.abort)


def hang(place):
    dist.recv(place.blank(1), 1 - place.rank)


def refuse_on_one_rank(place):
    if place.rank == 1:
        raise NotImplementedError("not here")
    dist.barrier()


def miscount(place):
    expect(place.values(), place.values(1))


def spoil_the_next(place):
    dist.all_reduce = lambda tensor: None
