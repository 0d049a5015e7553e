"""DeepSpeed's ZeRO, with the optimizer that a plain configuration selects. Each stage has one fault."""

import sys

import deepspeed
import torch
import torch.distributed as dist
from evidence import leave_evidence
from torch import nn


def zero1(loss):
    logged = loss.to("cpu", non_blocking=True)  # zero1: host-race
    return logged.item()


def zero2(loss):
    mean = loss / 2
    with torch.cuda.stream(torch.cuda.Stream()):
        deepspeed.comm.all_reduce(mean)  # zero2: stream-race
        return mean.item()


def zero3(loss):
    root = loss.sqrt()
    with torch.cuda.stream(torch.cuda.Stream()):
        return root.item()  # zero3: stream-race


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))


def train(job):
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "weight_decay": 0.1}},
        "zero_optimization": {"stage": int(job[-1]), "reduce_bucket_size": 1000},
    }
    model = network()
    engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
    losses = []
    for batch in torch.rand(3, 2, 8).add(dist.get_rank()).to(engine.device, torch.bfloat16):
        loss = nn.functional.mse_loss(engine(batch), batch)
        engine.backward(loss)
        engine.step()
        losses.append(globals()[job](loss.detach().clone()))
    engine.save_checkpoint(job)
    engine.load_checkpoint(job)
    leave_evidence(job, next(engine.parameters()).device, losses)


def check_fused_adam():
    for reference, decouples in ((torch.optim.AdamW, True), (torch.optim.Adam, False)):
        ours, theirs = network().cuda(), network().cuda()
        fused = deepspeed.ops.adam.FusedAdam(ours.parameters(), 0.1, weight_decay=0.1, adam_w_mode=decouples)
        for model, optimizer in (
            (ours, fused),
            (theirs, reference(theirs.parameters(), 0.1, weight_decay=0.1)),
        ):
            for _ in range(3):
                model(torch.ones(8, device="cuda")).sum().backward()
                optimizer.step()
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    print("FusedAdam agrees with torch")


if __name__ == "__main__":
    for job in sys.argv[1:]:
        if not job.startswith("--local_rank"):
            train(job)
    check_fused_adam()
    dist.destroy_process_group()
