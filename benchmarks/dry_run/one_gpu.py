"""Trains a model on one GPU for three steps and prints its peaks: `python one_gpu.py llama`.

It is plain PyTorch and transformers, so the same file runs on a real GPU and under `rankwise dry-run -n 1`.
"""

import json
import sys

import torch
import torch.nn.functional as F
from torch import nn

LLAMA = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 8,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "vocab_size": 32000,
    "use_cache": False,
}


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width), nn.Dropout(0.1)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.first(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.second(x))


def gpt(*, autocast=True, compiled=False):
    blocks = [Block(1024) for _ in range(8)]
    model = nn.Sequential(nn.Embedding(32000, 1024), *blocks, nn.Linear(1024, 32000)).cuda()
    for block in blocks if compiled else ():
        block.compile()

    def loss():
        tokens = torch.randint(32000, (8, 1024)).cuda()
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            return F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())

    return model, loss


def convolutions():
    layers = [nn.Conv2d(3, 64, 3, padding=1)]
    for width in (64, 128, 256):
        layers += [nn.BatchNorm2d(width), nn.ReLU(), nn.Conv2d(width, 2 * width, 3, padding=1)]
        layers.append(nn.MaxPool2d(2))
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)).cuda()

    def loss():
        images, labels = torch.randn(32, 3, 224, 224).cuda(), torch.randint(1000, (32,)).cuda()
        return F.cross_entropy(model(images), labels)

    return model, loss


def pretrained(kind, *, checkpointed=False, padded=False, dtype=torch.bfloat16, **sizes):
    import transformers

    config = transformers.AutoConfig.for_model(kind, **sizes)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).train()
    if checkpointed:
        model.gradient_checkpointing_enable()

    def loss():
        tokens = torch.randint(32000, (4, 1024))
        mask = torch.ones_like(tokens)
        if padded:
            mask[0, 900:] = 0
        with torch.autocast("cuda", torch.bfloat16, enabled=dtype == torch.float32):
            return model(input_ids=tokens.cuda(), attention_mask=mask.cuda(), labels=tokens.cuda()).loss

    return model, loss


MODELS = {
    "gpt": gpt,
    "gpt-float32": lambda: gpt(autocast=False),
    "gpt-compiled": lambda: gpt(compiled=True),
    "convolutions": convolutions,
    "llama": lambda: pretrained("llama", **LLAMA),
    "llama-checkpointed": lambda: pretrained("llama", checkpointed=True, dtype=torch.float32, **LLAMA),
    "llama-padded": lambda: pretrained("llama", padded=True, **LLAMA),
    "mixtral": lambda: pretrained("mixtral", **LLAMA | {"num_hidden_layers": 2}),
    "gpt2": lambda: pretrained("gpt2", dtype=torch.float32, use_cache=False),
}


def train(name):
    torch.manual_seed(0)
    model, compute_loss = MODELS[name]()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        compute_loss().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return {"allocated": torch.cuda.max_memory_allocated(), "reserved": torch.cuda.max_memory_reserved()}


if __name__ == "__main__":
    print(json.dumps(train(sys.argv[1])))
