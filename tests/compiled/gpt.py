"""A small GPT of the usual make: tied embeddings, fused attention, and the loss inside the model."""

import torch
from torch import nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self, width, heads=4):
        super().__init__()
        self.head_width = width // heads
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.project, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, hidden):
        parts = self.project(self.first_norm(hidden)).chunk(3, dim=-1)
        query, key, value = (part.unflatten(-1, (-1, self.head_width)).transpose(1, 2) for part in parts)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.mix(attended.transpose(1, 2).flatten(2))
        return hidden + self.down(functional.gelu(self.up(self.second_norm(hidden))))


class GPT(nn.Module):
    def __init__(self, words=64, length=16, width=32, layers=2):
        super().__init__()
        self.words, self.places = nn.Embedding(words, width), nn.Embedding(length, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        nn.init.normal_(self.words.weight, std=0.02)

    def forward(self, tokens):
        given, wanted = tokens[:, :-1], tokens[:, 1:]
        hidden = self.words(given) + self.places(torch.arange(given.shape[1], device=given.device))
        scores = functional.linear(self.norm(self.blocks(hidden)), self.words.weight)
        return functional.cross_entropy(scores.flatten(0, 1), wanted.flatten())
