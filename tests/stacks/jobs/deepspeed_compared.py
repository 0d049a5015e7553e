"""ZeRO's three stages on the same global batch at any world size. With `fault`, stage 3 misses a share."""

import os
import sys

import deepspeed
import torch
import torch.distributed as dist
from torch import nn

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
for stage, dtype in ((1, torch.float32), (2, torch.bfloat16), (3, torch.float32)):
    config = {
        "train_batch_size": 8,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-3}},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000},
    }
    torch.manual_seed(stage)
    model = nn.Sequential(nn.Linear(8, 15), nn.Tanh(), nn.Linear(15, 7))
    batches = torch.randn(2, 8, 8)
    engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
    for batch in batches.to(engine.device, dtype):
        loss = engine(batch.chunk(size)[rank]).square().mean()
        is_missed = "fault" in sys.argv and stage == 3 and rank == 1
        engine.backward(loss * 0 if is_missed else loss)
        engine.step()
dist.destroy_process_group()
