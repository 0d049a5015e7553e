"""What the examples share: a small Transformer that learns to predict bytes, and its training in one process.

Nothing here is distributed. Each example trains the same model on the same batches across ranks, and
checks that against one process.
"""

import torch
import torch.nn.functional as F
from torch import nn

TEXT = b"Write a distributed test once, run it on any accelerator or on none, and be told why it failed. "
VOCABULARY, WIDTH, HEAD_WIDTH, LAYERS = 128, 32, 8, 4
BATCH, LENGTH, STEPS = 8, 16, 3


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.feed_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, hidden):
        normed = self.attention_norm(hidden)
        # The number of heads is left open, because under tensor parallelism a rank has only some of them.
        query, key, value = (
            project(normed).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.out(attended.transpose(1, 2).flatten(2))
        return hidden + self.down(F.gelu(self.up(self.feed_norm(hidden))))


class Embedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH))

    def forward(self, tokens):
        return self.tokens(tokens) + self.positions


def make_model(seed=0):
    """Made on the CPU from a seed, so that every rank and every device starts from the same weights."""
    torch.manual_seed(seed)
    head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False))
    return nn.Sequential(Embedding(), *(Block() for _ in range(LAYERS)), head)


def blocks_of(model):
    return [module for module in model if isinstance(module, Block)]


def make_optimizer(model, **options):
    # Not Adam: it ignores the scale of the gradients, and so would hide a sum that should be an average.
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, **options)


def batch(step, device, part=0, parts=1):
    """A step's inputs and targets, or one of several equal parts of them."""
    starts = torch.randint(len(TEXT) - LENGTH, (BATCH,), generator=torch.Generator().manual_seed(step))
    rows = torch.tensor([list(TEXT[start : start + LENGTH + 1]) for start in starts])
    rows = rows.chunk(parts)[part].to(device)
    return rows[:, :-1].contiguous(), rows[:, 1:].contiguous()


def loss_of(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def train(model, optimizer, device, steps=range(STEPS), part=0, parts=1):
    for step in steps:
        inputs, targets = batch(step, device, part, parts)
        optimizer.zero_grad()
        loss_of(model(inputs), targets).backward()
        optimizer.step()
