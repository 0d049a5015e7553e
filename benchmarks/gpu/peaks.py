"""The tracked peak of a training step on each device, beside the allocator's own figure.

python benchmarks/gpu/peaks.py cuda virtual-cuda
"""

import sys

import torch
from torch import nn

import rankwise
from rankwise.memory import track


def perceptron():
    layers = [layer for _ in range(6) for layer in (nn.Linear(1024, 1024), nn.GELU())]
    return nn.Sequential(*layers), torch.randn(2048, 1024)


def transformer():
    layer = nn.TransformerEncoderLayer(512, 8, 2048, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), torch.randn(4, 512, 512)


def transformer_with_dropout():
    layer = nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), torch.randn(4, 512, 512)


def vocabulary():
    layers = nn.Embedding(8192, 256), nn.RMSNorm(256), nn.Linear(256, 8192), nn.LogSoftmax(-1)
    return nn.Sequential(*layers), torch.randint(8192, (4, 512))


def convolutions():
    layers = [layer for _ in range(4) for layer in (nn.Conv2d(32, 32, 3), nn.BatchNorm2d(32), nn.ReLU())]
    return nn.Sequential(*layers), torch.randn(16, 32, 96, 96)


def peaks(world):
    """The first step is left out, since a GPU's libraries take their workspaces in it."""
    measured = {}
    for make in (perceptron, transformer, transformer_with_dropout, vocabulary, convolutions):
        for dtype in (torch.float32, torch.bfloat16):
            model, batch = (part.to(world.device) for part in make())
            optimizer = torch.optim.AdamW(model.parameters())
            for _ in range(2):
                torch.accelerator.reset_peak_memory_stats()
                before = torch.accelerator.memory_stats()["requested_bytes.all.current"]
                with track() as tracker:
                    with torch.autocast(world.device.type, torch.bfloat16, enabled=dtype != torch.float32):
                        loss = model(batch).float().square().mean()
                    loss.backward()
                    optimizer.step()
                    optimizer.zero_grad()
                    del loss
                own = torch.accelerator.memory_stats()["requested_bytes.all.peak"] - before
            measured[f"{make.__name__}, {dtype}"] = tracker.peak_bytes, own
    return measured


def main(devices):
    measured = {device: rankwise.spawn(peaks, ranks=1, device=device)[0] for device in devices}
    for name, (first, _) in measured[devices[0]].items():
        print(name)
        for device in devices:
            tracked, own = measured[device][name]
            print(
                f"  {device:<14}{tracked / 2**20:7.1f} MiB  {tracked / own:.3f}× the allocator's figure"
                f"  {tracked / first:.3f}× {devices[0]}"
            )


if __name__ == "__main__":
    main(sys.argv[1:] or ["cuda", "virtual-cuda"])
