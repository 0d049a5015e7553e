"""Disturbs a repeat of the reference as another order of rounding would, to measure its noise."""

import numpy as np
import torch

from rankwise._torch.training.shards import local_part
from rankwise.compare.capture.tensors import dtype_name
from rankwise.compare.precision import rounding

_BLOCK_ELEMENTS = 2**17


class Jitter:
    """Ranks use the same numbers, so that replicas stay alike. torch's generator is left alone."""

    def __init__(self, seed: int) -> None:
        self._random = np.random.RandomState(seed)
        self._pattern = torch.from_numpy(self._random.uniform(-1, 1, 2 * _BLOCK_ELEMENTS).astype(np.float32))

    def disturb(self, tensor: torch.Tensor, *, is_sum: bool) -> None:
        """In place. The error of a sum does not shrink with it when its terms cancel."""
        start = self._random.randint(_BLOCK_ELEMENTS)
        part = local_part(tensor) if tensor.is_floating_point() else None
        size = rounding(dtype_name(tensor))
        if part is None or not size or part.values.layout != torch.strided or part.values.numel() == 0:
            return
        strides = part.values.stride()
        dense = part.values.permute(sorted(range(len(strides)), key=lambda axis: -strides[axis]))
        if not dense.is_contiguous():
            return
        with torch.inference_mode(dense.is_inference()):
            for block in dense.view(-1).split(_BLOCK_ELEMENTS):
                values = block.cpu().to(torch.promote_types(block.dtype, torch.float32))
                scale = values.abs()
                if is_sum and values.min() < 0 < values.max():
                    scale = scale.clamp(min=scale.median()) * (values != 0)
                moved = (values + size * scale * self._pattern[start : start + len(block)]).to(block.dtype)
                block.copy_(torch.where(moved.isfinite(), moved, values.to(block.dtype)))
