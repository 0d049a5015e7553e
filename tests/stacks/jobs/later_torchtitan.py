"""torchtitan 0.3.0, with the one function of torch 2.14 that it calls."""

import runpy

import torch.distributed as dist

if not hasattr(dist, "set_timeout"):
    dist.set_timeout = dist.distributed_c10d._set_pg_timeout
runpy.run_module("torchtitan.train", run_name="__main__")
