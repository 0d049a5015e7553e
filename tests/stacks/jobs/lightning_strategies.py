"""Lightning's Trainer and Fabric. Each job has one fault, in its way of logging the loss."""

import sys

import lightning
import torch
import torch.distributed as dist
from evidence import leave_evidence
from torch import nn
from torch.utils.data import DataLoader


def trainer_ddp(loss):
    mean = loss / 2
    with torch.cuda.stream(torch.cuda.Stream()):
        dist.all_reduce(mean)  # trainer_ddp: stream-race
        return mean.item()


def trainer_ddp_spawn(loss):
    logged = loss.to("cpu", non_blocking=True)  # trainer_ddp_spawn: host-race
    return logged.item()


def trainer_fsdp(loss):
    root = loss.sqrt()
    with torch.cuda.stream(torch.cuda.Stream()):
        return root.item()  # trainer_fsdp: stream-race


def fabric_ddp(loss):
    logged = loss.mul(2).to("cpu", non_blocking=True)  # fabric_ddp: host-race
    return logged.item()


def fabric_ddp_spawn(loss):
    worst = loss.clone()
    with torch.cuda.stream(torch.cuda.Stream()):
        dist.all_reduce(worst, dist.ReduceOp.MAX)  # fabric_ddp_spawn: stream-race
        return worst.item()


def fabric_fsdp(loss):
    logged = loss.exp().to("cpu", non_blocking=True)  # fabric_fsdp: host-race
    return logged.item()


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4))


def batches():
    return DataLoader(torch.rand(12, 4), batch_size=2)


class Autoencoder(lightning.LightningModule):
    def __init__(self, read_loss):
        super().__init__()
        self.network, self.read_loss, self.losses = network(), read_loss, []

    def training_step(self, batch):
        loss = nn.functional.mse_loss(self.network(batch), batch)
        self.log("loss", loss, sync_dist=True)
        self.losses.append(self.read_loss(loss.detach().clone()))
        return loss

    def validation_step(self, batch):
        self.log("error", (self.network(batch) - batch).abs().mean(), sync_dist=True)

    def on_train_end(self):
        leave_evidence(self.read_loss.__name__, next(self.parameters()).device, self.losses)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def loop(fabric, read_loss):
    model = fabric.setup_module(network())
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters()))
    losses = []
    for batch in fabric.setup_dataloaders(batches()):
        loss = nn.functional.mse_loss(model(batch), batch)
        fabric.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(read_loss(loss.detach().clone()))
    fabric.save(read_loss.__name__, {"model": model, "optimizer": optimizer})
    leave_evidence(read_loss.__name__, next(model.parameters()).device, losses)


if __name__ == "__main__":
    for job in sys.argv[1:]:
        lightning.seed_everything(0)
        interface, _, strategy = job.partition("_")
        options = {"devices": 2, "strategy": strategy, "precision": "bf16-mixed"}
        if interface == "fabric":
            lightning.Fabric(**options).launch(loop, globals()[job])
        else:
            trainer = lightning.Trainer(
                **options, max_epochs=1, logger=False, default_root_dir=job, enable_progress_bar=False
            )
            trainer.fit(Autoencoder(globals()[job]), batches(), batches())
