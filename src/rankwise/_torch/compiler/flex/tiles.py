"""Flex attention on host tensors, a few rows of scores at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_ROWS_IN_A_TILE = 128
_SCORES_IN_A_TILE = 2**21


@dataclass
class Blocks:
    """For each sample, head, block of queries and block of keys: whether a block mask lists it."""

    partial: Tensor
    full: Tensor
    height: int
    width: int

    @classmethod
    def read(cls, lists: list[Any], sizes: list[int], key_length: int) -> "Blocks":
        """`lists` are a `BlockMask`'s counts and indices, of the partial blocks and then of the full ones."""
        height, width = sizes
        columns = math.ceil(key_length / width)
        counts, indices, full_counts, full_indices = lists
        partial = _table(counts, indices, columns)
        if full_counts is None:
            return cls(partial, torch.zeros_like(partial), height, width)
        return cls(partial, _table(full_counts, full_indices, columns), height, width)

    def rows(self, table: Tensor, samples: Tensor, heads: Tensor, rows: Tensor) -> Tensor:
        table = table[samples % table.size(0)][:, :, rows // self.height]
        return table if table.size(1) == 1 else table[:, heads % table.size(1)]


def _table(counts: Tensor, indices: Tensor, columns: int) -> Tensor:
    is_listed = _positions(indices.size(-1)) < counts.unsqueeze(-1)
    table = indices.new_zeros((*counts.shape, columns + 1), dtype=torch.bool)
    return table.scatter_(-1, indices.long().where(is_listed, columns).clamp(max=columns), True)[
        ..., :columns
    ]


def _positions(count: int) -> Tensor:
    return torch.arange(count, device="cpu")


@dataclass
class Tile:
    place: tuple[slice, slice, slice]
    """Its samples, heads and rows."""
    indices: tuple[Tensor, Tensor, Tensor, Tensor]
    """Its samples, heads, rows and columns, as the program's functions take them."""
    is_hidden: Tensor


@dataclass
class Attention:
    """The functions take whole tiles. With no blocks, the mask's function alone decides, as in eager code."""

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    modify: Callable[..., Tensor]
    is_visible: Callable[..., Tensor]
    blocks: Blocks | None

    @property
    def dtype(self) -> torch.dtype:
        return torch.float64 if self.query.dtype == torch.float64 else torch.float32

    def forward(self, output: Tensor, log_sums: Tensor, maxima: Tensor) -> None:
        output.zero_()
        log_sums.fill_(-math.inf)
        maxima.fill_(-math.inf)
        for tile in self._tiles():
            scores = self._modified(tile, self._scores(tile))
            maxima[tile.place] = largest = scores.amax(-1)
            largest = _without_empty_rows(largest)
            weights = scores.sub_(largest.unsqueeze(-1)).exp_()
            sums = weights.sum(-1)
            log_sums[tile.place] = sums.log() + largest
            mixed = _product(weights, self._columns_of(self.value, tile))
            output[tile.place] = mixed / sums.clamp(min=1).unsqueeze(-1)

    def backward(
        self,
        results: tuple[Tensor, Tensor],
        gradients: tuple[Tensor, Tensor],
        differentiate: Callable[..., list[Any]],
        for_captured: list[Tensor | None],
    ) -> list[Tensor]:
        """Takes the output and the sums' logarithms, and their gradients. It adds to `for_captured`."""
        output, log_sums, for_output, for_log_sums = (each.to(self.dtype) for each in (*results, *gradients))
        log_sums = _without_empty_rows(log_sums).unsqueeze(-1)
        row_means = ((output * for_output).sum(-1) - for_log_sums).unsqueeze(-1)
        for_query, for_key, for_value = (
            torch.zeros_like(each, dtype=self.dtype) for each in (self.query, self.key, self.value)
        )
        for tile in self._tiles():
            scores = self._scores(tile)
            weights = self._modified(tile, scores).sub_(log_sums[tile.place]).exp_()
            for_weights = _product(for_output[tile.place], self._columns_of(self.value, tile).mT)
            for_modified = for_weights.sub_(row_means[tile.place]).mul_(weights)
            for_scores, *parts = differentiate(scores, *tile.indices, for_modified)
            for total, part in zip(for_captured, parts[len(tile.indices) :], strict=True):
                if total is not None:
                    total += part
            for_scores = for_scores.to(self.dtype).masked_fill(tile.is_hidden, 0)
            for_query[tile.place] = _product(for_scores, self._columns_of(self.key, tile)) * self.scale
            _add_to_columns(for_key, tile, for_scores, self.query[tile.place].to(self.dtype) * self.scale)
            _add_to_columns(for_value, tile, weights, for_output[tile.place])
        return [for_query, for_key, for_value]

    def _tiles(self) -> Iterator[Tile]:
        samples, heads, rows, _ = self.query.shape
        scores_in_a_sample = heads * min(rows, _ROWS_IN_A_TILE) * self.key.size(2)
        step = max(1, _SCORES_IN_A_TILE // max(1, scores_in_a_sample))
        for sample in range(0, samples, step):
            for row in range(0, rows, _ROWS_IN_A_TILE):
                place = slice(sample, sample + step), slice(None), slice(row, row + _ROWS_IN_A_TILE)
                if tile := self._tile_at(place):
                    yield tile

    def _tile_at(self, place: tuple[slice, slice, slice]) -> Tile | None:
        """As a GPU's kernel does, it skips unlisted blocks and asks the mask nothing about full ones."""
        samples, heads, rows = (_positions(self.query.size(axis))[part] for axis, part in enumerate(place))
        columns = _positions(self.key.size(2))
        if blocks := self.blocks:
            partial, full = (
                blocks.rows(each, samples, heads, rows) for each in (blocks.partial, blocks.full)
            )
            columns = columns[(partial | full).flatten(0, 2).any(0)[columns // blocks.width]]
        if len(columns) == 0:
            return None
        is_visible = _without_repeats(self.is_visible(samples, heads, rows, columns))
        if blocks:
            is_visible = (
                full[..., columns // blocks.width] | partial[..., columns // blocks.width] & is_visible
            )
        return Tile(place, (samples, heads, rows, columns), ~is_visible)

    def _columns_of(self, tensor: Tensor, tile: Tile) -> Tensor:
        return _samples_of(tensor, tile).index_select(2, tile.indices[3]).to(self.dtype)

    def _scores(self, tile: Tile) -> Tensor:
        return _product(
            self.query[tile.place].to(self.dtype) * self.scale, self._columns_of(self.key, tile).mT
        )

    def _modified(self, tile: Tile, scores: Tensor) -> Tensor:
        return self.modify(scores, *tile.indices).to(self.dtype).masked_fill(tile.is_hidden, -math.inf)


def _samples_of(tensor: Tensor, tile: Tile) -> Tensor:
    """One sample of keys may serve all the queries."""
    return tensor if tensor.size(0) == 1 else tensor[tile.place[0]]


def _by_key_head(tensor: Tensor, key_heads: int) -> Tensor:
    """The rows of all the query's heads that share a head of the key, one after the other."""
    return tensor.reshape(tensor.size(0), key_heads, -1, tensor.size(3))


def _product(by_query: Tensor, by_key: Tensor) -> Tensor:
    return (_by_key_head(by_query, by_key.size(1)) @ by_key).reshape(*by_query.shape[:3], -1)


def _add_to_columns(total: Tensor, tile: Tile, weights: Tensor, rows: Tensor) -> None:
    total = _samples_of(total, tile)
    part = _by_key_head(weights, total.size(1)).mT @ _by_key_head(rows, total.size(1))
    total.index_add_(2, tile.indices[3], part.sum_to_size(total.size(0), *part.shape[1:]))


def _without_empty_rows(statistic: Tensor) -> Tensor:
    """So that a row which sees no key gets weights of zero, and not NaN."""
    return statistic.masked_fill(statistic.isneginf(), 0)


def _without_repeats(tensor: Tensor) -> Tensor:
    """Most masks are the same for every head."""
    return tensor[tuple(slice(1) if stride == 0 else slice(None) for stride in tensor.stride())]
