"""How a job shows that it really trained, on which device and in how large a world."""

import json
from pathlib import Path

import torch
import torch.distributed as dist


def leave_evidence(job, device, losses):
    losses = [float(loss) for loss in losses]
    seen = {
        "device": str(device),
        "ranks": dist.get_world_size(),
        "steps": len(losses),
        "is_finite": bool(torch.tensor(losses).isfinite().all()),
    }
    Path(f"{job}.{dist.get_rank()}.evidence").write_text(json.dumps(seen))
