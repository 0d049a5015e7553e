"""Finds the tensors in a call's arguments or result, and summarises them."""

import dataclasses
from collections.abc import Iterator, Mapping

import numpy as np
import torch

from rankwise._torch.training.shards import local_part
from rankwise.compare.recording import Form, Summary
from rankwise.compare.summarising import Summariser, regions

_DEEPEST_NESTING = 3
_MOST_ITEMS = 32


def tensors_in(value: object, path: tuple[str, ...] = ()) -> Iterator[tuple[str, torch.Tensor]]:
    """Each with its slot, such as `0` or `logits`."""
    if isinstance(value, torch.Tensor):
        yield ".".join(path), value
    elif len(path) < _DEEPEST_NESTING:
        for name, item in _items(value)[:_MOST_ITEMS]:
            yield from tensors_in(item, (*path, str(name)))


def _items(value: object) -> list[tuple[object, object]]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(enumerate(value[:_MOST_ITEMS]))
    if dataclasses.is_dataclass(value):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return []


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def summarise(tensor: torch.Tensor, form: Form = "plain") -> Summary | None:
    """Of this rank's part. The sums are made on the host, so that they do not depend on the device."""
    part = local_part(tensor)
    if part is None:
        return None
    values = part.values
    if values.layout != torch.strided:
        values = values.to_dense()
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    if values.ndim == 0:
        values = values.reshape(1)
    summariser = Summariser(tuple(values.shape))
    for region in regions(tuple(values.shape)):
        block = np.ascontiguousarray(values[region].cpu().double().resolve_neg().numpy())
        summariser.add(region, block if part.partial_weight is None else block * part.partial_weight)
    return summariser.summary(dtype_name(tensor), form if part.partial_weight is None else "partial")
