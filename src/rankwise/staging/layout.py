"""Decides where each dense tensor goes in an arena, and makes its host tensor there.

Tensors that share a storage share one in the copy too. Large parts of it that none of them uses are left out.
"""

import operator
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from rankwise._torch.memory.host_memory import bytes_of, mark_shared
from rankwise._torch.tensors.parts import view_of
from rankwise.staging.arena import Lease
from rankwise.staging.errors import StagingError
from rankwise.staging.transfer import Copies

_ALIGNMENT = 64
_SMALL_TENSOR = 64 * 1024
_SMALL_WASTE = 4096
_COPYABLE_DTYPES = frozenset(
    getattr(torch, name)
    for name in (
        *("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"),
        *("complex128", "complex64", "int64", "int32", "int16", "int8", "uint8", "bool"),
    )
)


class Placed(NamedTuple):
    by_id: dict[int, object]
    """The host tensor for the `id` of each tensor of the state."""
    copies: Copies
    """What will fill them."""


@dataclass
class _Stretch:
    """Bytes of a storage that are copied as one, and the views that lie in them."""

    start: int
    end: int
    views: list[torch.Tensor]
    offset: int = 0
    """Where it starts in the staged storage."""
    is_packed: bool = False
    """Whether its only view is so full of gaps that its elements are copied instead."""

    @property
    def size(self) -> int:
        return self.views[0].nbytes if self.is_packed else self.end - self.start


class Layout:
    """Each source storage gets its own: DCP clones views of a larger one, and `torch.save` writes it all."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self.size = 0
        self._batches: list[tuple[range, list[torch.Tensor]]] = []
        self._viewed: list[tuple[int, torch.UntypedStorage, list[_Stretch]]] = []
        alone, shared = _by_storage(tensors)
        for storage_size, batch in _batches_of_like(alone):
            if _all_fill(batch, storage_size):
                step = _aligned(storage_size)
                self._batches.append((range(self.size, self.size + step * len(batch), step), batch))
                self.size += step * len(batch)
            else:
                shared.update({tensor.untyped_storage(): [tensor] for tensor in batch})
        for storage, views in shared.items():
            stretches = _stretches(views, storage.nbytes())
            self._viewed.append((self.size, storage, stretches))
            self.size += _aligned(stretches[-1].offset + stretches[-1].size)

    def place(self, lease: Lease) -> Placed:
        placed = Placed({}, Copies([], []))
        buffer = lease.buffer()
        for starts, batch in self._batches:
            targets = _place_batch(batch, buffer, starts, placed.copies)
            placed.by_id.update(zip(map(id, batch), targets, strict=True))
            if lease.is_shared:
                mark_shared(map(torch.Tensor.untyped_storage, targets))
        for start, source, stretches in self._viewed:
            storage = lease.storage(start, stretches[-1].offset + stretches[-1].size)
            for stretch in stretches:
                _place_stretch(stretch, source, storage, placed)
        return placed


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def _by_storage(
    tensors: Iterable[torch.Tensor],
) -> tuple[dict[torch.UntypedStorage, torch.Tensor], dict[torch.UntypedStorage, list[torch.Tensor]]]:
    """The tensors that have a storage to themselves, and those that share one."""
    alone: dict[torch.UntypedStorage, torch.Tensor] = {}
    shared: dict[torch.UntypedStorage, list[torch.Tensor]] = {}
    for tensor in tensors:
        storage = tensor.untyped_storage()
        if (first := alone.setdefault(storage, tensor)) is not tensor:
            shared.setdefault(storage, [first]).append(tensor)
    for storage in shared:
        del alone[storage]
    return alone, shared


def _batches_of_like(alone: dict[torch.UntypedStorage, torch.Tensor]) -> list[tuple[int, list[torch.Tensor]]]:
    """A model repeats a few shapes many times, and with small tensors the calls cost more than the copy."""
    batches: defaultdict[tuple[int, torch.dtype, torch.Size], list[torch.Tensor]] = defaultdict(list)
    for storage, tensor in alone.items():
        batches[storage.nbytes(), tensor.dtype, tensor.shape].append(tensor)
    return [(key[0], batch) for key, batch in batches.items()]


def _place_batch(
    batch: list[torch.Tensor], buffer: object, starts: range, copies: Copies
) -> list[torch.Tensor]:
    like = batch[0]
    targets = _tensors_like(like, buffer, starts)
    is_small = like.dim() and like.nbytes == starts.step <= _SMALL_TENSOR
    if is_small and all(map(operator.attrgetter("is_cpu"), batch)):
        run = torch.frombuffer(buffer, dtype=like.dtype, count=like.numel() * len(batch), offset=starts.start)
        copies.runs.append((run.view(-1, *like.shape[1:]), batch))
    else:
        copies.pairs.extend(zip(targets, batch, strict=True))
    return targets


def _tensors_like(like: torch.Tensor, buffer: object, starts: range) -> list[torch.Tensor]:
    dtype, count, shape, strides = like.dtype, like.numel(), like.shape, like.stride()
    flat = [torch.frombuffer(buffer, dtype=dtype, count=count, offset=start) for start in starts]
    if strides == (1,):
        return flat
    model = flat[0].view(shape)
    if model.stride() == strides:
        return [target.resize_as_(model) for target in flat]  # It is the quicker call.
    return [target.as_strided_(shape, strides) for target in flat]


def _all_fill(batch: list[torch.Tensor], storage_size: int) -> bool:
    """Whether each tensor is simply its storage's bytes in order, with the same strides as the others."""
    like = batch[0]
    return (
        like.nbytes == storage_size > 0
        and like.dtype in _COPYABLE_DTYPES
        and all(map(torch.Tensor.is_contiguous, batch))
        and not any(map(torch.Tensor.is_neg, batch))
        and not (like.is_complex() and any(map(torch.Tensor.is_conj, batch)))
        and (1 not in like.shape or len(set(map(torch.Tensor.stride, batch))) == 1)
    )


def _stretches(views: list[torch.Tensor], storage_size: int) -> list[_Stretch]:
    stretches = _merge_overlapping([_extent(view, storage_size) for view in views])
    for stretch in stretches:
        view, *others = stretch.views
        is_gappy = _is_wasteful(view.nbytes, stretch.end - stretch.start)
        stretch.is_packed = is_gappy and not others and view.dtype in _COPYABLE_DTYPES
    if not _is_wasteful(sum(stretch.size for stretch in stretches), storage_size):
        return [_Stretch(0, storage_size, views)]
    offset = 0
    for stretch in stretches:
        # Every view must stay a whole number of its elements from the start of the storage.
        element = max(view.element_size() for view in stretch.views)
        stretch.start -= stretch.start % element
        stretch.offset = offset + -offset % element
        offset = stretch.offset + stretch.size
    return stretches


def _is_wasteful(used: int, size: int) -> bool:
    return size - used > max(_SMALL_WASTE, used // 32)


def _extent(view: torch.Tensor, storage_size: int) -> _Stretch:
    if view.numel() == 0:
        return _Stretch(0, 0, [view])
    first = int(view.storage_offset())
    last = first + sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
    if (last + 1) * view.element_size() > storage_size:
        raise StagingError(
            f"cannot stage a {view.dtype} tensor of shape {list(view.shape)}: its storage has been freed"
        )
    return _Stretch(first * view.element_size(), (last + 1) * view.element_size(), [view])


def _merge_overlapping(extents: list[_Stretch]) -> list[_Stretch]:
    merged: list[_Stretch] = []
    for extent in sorted(extents, key=lambda extent: (extent.start, extent.end)):
        if merged and extent.start < merged[-1].end:
            merged[-1].end = max(merged[-1].end, extent.end)
            merged[-1].views += extent.views
        else:
            merged.append(extent)
    return merged


def _place_stretch(
    stretch: _Stretch, source: torch.UntypedStorage, storage: torch.UntypedStorage, placed: Placed
) -> None:
    for view in stretch.views:
        if stretch.is_packed:
            offset, strides = stretch.offset, torch.empty_like(view, device="meta").stride()
        else:
            offset = int(view.storage_offset()) * view.element_size() - stretch.start + stretch.offset
            strides = view.stride()
        geometry = offset // view.element_size(), view.shape, strides
        target = view_of(storage, view.dtype, geometry, view.is_conj(), view.is_neg())
        placed.by_id[id(view)] = target
    if stretch.is_packed:
        placed.copies.pairs.append((target, view))
    elif stretch.size:
        target = bytes_of(storage)[stretch.offset : stretch.offset + stretch.size]
        placed.copies.pairs.append((target, bytes_of(source)[stretch.start : stretch.end]))
