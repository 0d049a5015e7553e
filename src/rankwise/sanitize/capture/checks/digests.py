"""Two numbers that stand for a value when it is compared between ranks."""

import math
import zlib
from collections.abc import Iterable

import numpy as np
import torch

from rankwise._torch.comm.replica_hooks import is_plain

VALUE_SAMPLE = 4096
MOST_DIGESTS = 4096

Named = Iterable[tuple[str, object]]


def digest_all(values: Named, sample: int) -> dict[str, tuple[float, float]]:
    """Leaves out what it cannot read. Of a tensor it reads about `sample` elements."""
    digests = {}
    for name, value in values:
        if isinstance(value, torch.Tensor) and is_plain(value):
            if digest := _tensor_digest(value, sample):
                digests[name] = digest
        elif isinstance(value, int | float | str | bytes):
            digests[name] = divmod(float(zlib.crc32(repr(value).encode())), 65536.0)
        if len(digests) == MOST_DIGESTS:
            break
    return digests


def _tensor_digest(tensor: torch.Tensor, sample: int) -> tuple[float, float] | None:
    """Two weighted sums of evenly spread elements, which do not depend on the tensor's layout."""
    if tensor.numel() == 0 or tensor.untyped_storage().nbytes() == 0 or tensor.is_complex():
        return None
    share = math.ceil(sample ** (1 / max(1, sum(size > 1 for size in tensor.shape))))
    spread = tensor.detach()[tuple(slice(None, None, math.ceil(size / share)) for size in tensor.shape)]
    try:
        values = spread.cpu().double().numpy().ravel()
    except (NotImplementedError, RuntimeError, TypeError):
        return None
    weights = np.arange(1.0, 2.0, 1 / len(values))[: len(values)]
    with np.errstate(all="ignore"):
        return float(np.abs(values) @ weights), float(np.maximum(values, 0) @ weights)
