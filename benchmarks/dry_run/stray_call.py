"""Trains llama.py's model cut to a few layers, with one rank that also sums a figure which no other sends.

rankwise dry-run -n 256 --ranks all benchmarks/dry_run/stray_call.py
"""

import llama
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

STRAY_RANK, LAYERS = 173, 2


def log_gradient(optimizer, *_):
    if dist.get_rank() == STRAY_RANK:
        dist.all_reduce(optimizer.param_groups[0]["params"][0].grad.to_local().norm())


llama.MODELS["8b"] = llama.MODELS["8b"]._replace(layers=LAYERS)
register_optimizer_step_post_hook(log_gradient)
llama.main(llama.parse())
