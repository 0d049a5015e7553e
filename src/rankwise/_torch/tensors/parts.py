"""Takes tensors of every kind apart into plain dense ones, and puts them together again on the host."""

import copyreg
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

from rankwise._torch.memory.host_memory import bytes_of

_UNCHANGING_TYPES = (
    ("torch.distributed", "ProcessGroup"),
    ("torch.distributed.device_mesh", "DeviceMesh"),
    ("torch.distributed.tensor._dtensor_spec", "DTensorSpec"),
)


class Parts(NamedTuple):
    dense: Sequence[torch.Tensor]
    join: Callable[..., torch.Tensor]
    """Makes the host tensor from host copies of `dense`. It has no Python attributes yet."""


def without_subclass_overrides() -> AbstractContextManager[None]:
    context: AbstractContextManager[None] = torch._C.DisableTorchFunctionSubclass()
    return context


def unchanging_types() -> tuple[type, ...]:
    """Descriptions of the world, which copies share. A module that is not loaded has no instances."""
    kinds = (getattr(sys.modules.get(module), name, None) for module, name in _UNCHANGING_TYPES)
    return tuple(kind for kind in kinds if kind is not None)


def attributes_of(tensor: torch.Tensor) -> dict[str, Any]:
    slots = copyreg._slotnames(type(tensor))  # type: ignore[attr-defined]
    return vars(tensor) | {name: getattr(tensor, name) for name in slots if hasattr(tensor, name)}


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether its data is in its attributes, like a DTensor's or a ShardedTensor's."""
    if type(tensor) is torch.Tensor or tensor.layout != torch.strided or tensor.is_nested:
        return False
    try:
        return tensor.untyped_storage().data_ptr() == 0 and _overrides_dispatch(tensor)
    except RuntimeError:
        return True


def _overrides_dispatch(tensor: torch.Tensor) -> bool:
    return torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def take_apart(tensor: torch.Tensor) -> Parts | None:
    """None for a kind whose memory cannot be reached: nested, MKL-DNN and meta tensors."""
    if tensor.is_meta or tensor.is_nested or tensor.is_mkldnn:
        return None
    if is_wrapper(tensor):
        return _wrapper_parts(tensor)
    if tensor.is_quantized:
        return _quantized_parts(tensor)
    if tensor.layout != torch.strided:
        return _sparse_parts(tensor)
    if type(tensor) is torch.Tensor or isinstance(tensor, torch.nn.Parameter):
        return Parts([tensor], lambda data: data)
    with torch._C._DisableTorchDispatch():
        plain = tensor.as_subclass(torch.Tensor)
    return Parts([plain], lambda data: torch.Tensor._make_subclass(type(tensor), data))


def _wrapper_parts(tensor: torch.Tensor) -> Parts:
    if type(tensor).__name__ == "AsyncCollectiveTensor":
        tensor.trigger_wait()  # type: ignore[attr-defined]
    shell = torch.Tensor._make_wrapper_subclass(
        type(tensor),
        tensor.size(),
        strides=tensor.stride(),
        storage_offset=tensor.storage_offset(),
        dtype=tensor.dtype,
        device=torch.device("cpu"),
    )
    return Parts([], lambda: shell)


def _sparse_parts(tensor: torch.Tensor) -> Parts:
    options: dict[str, Any] = {"size": tensor.shape, "device": "cpu", "check_invariants": False}
    if tensor.layout == torch.sparse_coo:
        return Parts(
            [tensor._indices(), tensor._values()],
            lambda *parts: torch.sparse_coo_tensor(*parts, is_coalesced=tensor.is_coalesced(), **options),
        )
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        indices = [tensor.crow_indices(), tensor.col_indices()]
    else:
        indices = [tensor.ccol_indices(), tensor.row_indices()]
    return Parts(
        [*indices, tensor.values()],
        lambda *parts: torch.sparse_compressed_tensor(*parts, layout=tensor.layout, **options),
    )


def _quantized_parts(tensor: torch.Tensor) -> Parts:
    if tensor.untyped_storage().nbytes() > tensor.numel() * tensor.element_size():
        tensor = tensor.clone()
    options: dict[str, Any] = {"dtype": tensor.dtype, "device": "cpu"}

    def join(data: torch.Tensor, *channels: torch.Tensor) -> torch.Tensor:
        if channels:
            empty = torch._empty_per_channel_affine_quantized(
                [0], scales=channels[0], zero_points=channels[1], axis=tensor.q_per_channel_axis(), **options
            )
        else:
            empty = torch._empty_affine_quantized(
                [0], scale=tensor.q_scale(), zero_point=tensor.q_zero_point(), **options
            )
        return empty.set_(data.untyped_storage(), 0, tensor.shape, tensor.stride())

    dense = [bytes_of(tensor.untyped_storage())]
    if tensor.qscheme() != torch.per_tensor_affine:
        dense += [tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()]
    return Parts(dense, join)


def view_of(
    storage: torch.UntypedStorage,
    dtype: torch.dtype,
    geometry: tuple[int, Sequence[int], Sequence[int]],
    is_conj: bool,
    is_neg: bool,
) -> torch.Tensor:
    """A host tensor at an offset, shape and strides, with the two bits that change signs lazily."""
    view = torch.empty(0, dtype=dtype, device="cpu").set_(storage, *geometry)
    torch._C._set_conj(view, is_conj)
    torch._C._set_neg(view, is_neg)
    return view
