"""Trains torch's test Transformer under FSDP2, phase by phase, against its `fsdp_budget`."""

import torch
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.testing._internal.distributed._tensor.common_dtensor import ModelArgs, Transformer

from rankwise.memory import fsdp_budget, track


def transformer(**changes):
    shape = {"vocab_size": 32, "n_layers": 3, "dim": 768, "n_heads": 12, "weight_tying": False}
    return Transformer(ModelArgs(**shape | changes))


def step_in_backward(model):
    optimizers = {parameter: torch.optim.Adam([parameter], foreach=False) for parameter in model.parameters()}

    def step(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(step)


def train(shape=None, steps=2, foreach=False, slack="18MB", **options):
    """Returns the bytes that each phase used and was allowed. Going over raises."""
    device = torch.device("virtual", torch.distributed.get_rank())
    model = transformer(**shape or {})
    budget = fsdp_budget(model, torch.distributed.get_world_size(), foreach=foreach, slack=slack, **options)
    policies = {
        "reshard_after_forward": options.get("reshard_after_forward", True),
        "offload_policy": CPUOffloadPolicy() if options.get("offload") else OffloadPolicy(),
        "mp_policy": options.get("mixed_precision", MixedPrecisionPolicy()),
    }
    with track(phases=budget, device=device, warm_up=True) as tracker:
        with tracker.phase("init"):
            for module in (*model.layers, model):
                fully_shard(module, **policies)
        optimizer = torch.optim.Adam(model.parameters(), foreach=foreach)
        if in_backward := options.get("optimizer_in_backward"):
            step_in_backward(model)
        tokens = torch.zeros(1, 4, dtype=torch.long, device=device)
        for _ in range(steps):
            with tracker.phase("forward"):
                loss = model(tokens).sum()
            with tracker.phase("backward"):
                loss.backward()
            with tracker.phase("optimizer"):
                if not in_backward:
                    optimizer.step()
            with tracker.phase("zero_grad"):
                optimizer.zero_grad()
            tracker.step()
    used = {name: usage.peak_active_bytes for name, usage in tracker.phases.items()}
    used["zero_grad"] = tracker.phases["zero_grad"].final_active_bytes
    return {
        name: (used[name], bound.bytes if steps == 1 else bound.later_bytes) for name, bound in budget.items()
    }
