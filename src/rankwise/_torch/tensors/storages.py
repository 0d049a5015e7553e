"""The storages behind tensors, found without running an operator."""

import gc
import itertools
from collections.abc import Iterable, Iterator

import torch


def storages_of(tensors: Iterable[object]) -> list[torch.UntypedStorage]:
    """Looks inside wrappers such as DTensor, and skips whatever has no memory."""
    with torch._C.DisableTorchFunction():
        return [storage for tensor in tensors for storage in _storages(tensor)]


def _storages(tensor: object) -> Iterator[torch.UntypedStorage]:
    if not isinstance(tensor, torch.Tensor):
        return
    try:
        if hasattr(type(tensor), "__tensor_flatten__"):
            for name in tensor.__tensor_flatten__()[0]:  # type: ignore[attr-defined]
                yield from _storages(getattr(tensor, name))
        elif (storage := tensor.untyped_storage()).device.type != "meta" and address_of(storage):
            yield storage
    except (RuntimeError, ValueError, AttributeError):
        return  # Sparse, lazy, wrapped by torch.func, or half built.


def address_of(storage: torch.UntypedStorage) -> int:
    return storage.data_ptr() & (2**63 - 1)


def gradients_of(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor | None]:
    with torch._C.DisableTorchFunction():
        return [tensor.grad for tensor in tensors if tensor.is_leaf]


def live_objects() -> tuple[list[torch.Tensor], list[torch.optim.Optimizer]]:
    """The tensors and optimizers that Python can reach."""
    tensor_types, optimizer_types = _family(torch.Tensor), _family(torch.optim.Optimizer)
    wanted = tensor_types | optimizer_types
    # isinstance() would wake lazy modules and proxies.
    everything = gc.get_objects()
    found = list(itertools.compress(everything, map(wanted.__contains__, map(type, everything))))
    return (
        [thing for thing in found if type(thing) in tensor_types],
        [thing for thing in found if type(thing) in optimizer_types],
    )


def live_storages() -> list[torch.UntypedStorage]:
    tensors, _ = live_objects()
    return storages_of([*tensors, *gradients_of(tensors)])


def _family(root: type) -> set[type]:
    return {root}.union(*map(_family, type.__subclasses__(root)))
