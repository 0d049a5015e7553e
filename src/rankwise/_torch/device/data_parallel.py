"""The copies between the devices of one process that `nn.DataParallel` makes, which only CUDA builds have."""

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor


def add_copies() -> None:
    vars(torch._C).update(
        _broadcast=_broadcast,
        _broadcast_coalesced=_broadcast_coalesced,
        _broadcast_out=_broadcast_out,
        _gather=_gather,
        _gather_out=_gather_out,
        _scatter=_scatter,
        _scatter_out=_scatter_out,
    )
    # Without NCCL, torch adds the devices' gradients up itself.
    vars(torch.cuda.nccl)["is_available"] = lambda tensors: False


def _place(index: int | None) -> torch.device:
    if index is None:
        return torch.device("cuda")
    return torch.device("cpu") if index == -1 else torch.device("cuda", index)


def _on(
    streams: Sequence[torch.Stream | None] | None, index: int
) -> contextlib.AbstractContextManager[object]:
    return (streams[index] if streams else None) or contextlib.nullcontext()


def _broadcast(tensor: Tensor, devices: Sequence[int]) -> list[Tensor]:
    return [tensor.to(_place(device)) for device in devices]


def _broadcast_coalesced(tensors: Sequence[Tensor], devices: Sequence[int], size: int) -> list[list[Tensor]]:
    if any(tensor.get_device() != devices[0] for tensor in tensors):
        raise RuntimeError(f"All tensors must be on devices[0]: {devices[0]}")
    return [[tensor.to(_place(device)) for tensor in tensors] for device in devices]


def _broadcast_out(tensor: Tensor, targets: Sequence[Tensor]) -> list[Tensor]:
    return [target.copy_(tensor) for target in targets]


def _scatter(
    tensor: Tensor,
    devices: Sequence[int],
    sizes: Sequence[int] | None,
    dim: int,
    streams: Sequence[torch.Stream | None] | None,
) -> list[Tensor]:
    chunks = tensor.chunk(len(devices), dim) if sizes is None else tensor.split_with_sizes(sizes, dim)
    parts = []
    for index, chunk in enumerate(chunks):
        with _on(streams, index):
            parts.append(chunk.to(_place(devices[index]), non_blocking=True))
    return parts


def _scatter_out(
    tensor: Tensor, targets: Sequence[Tensor], dim: int, streams: Sequence[torch.Stream | None] | None
) -> Sequence[Tensor]:
    for index, chunk in enumerate(tensor.split_with_sizes([target.size(dim) for target in targets], dim)):
        with _on(streams, index):
            targets[index].copy_(chunk, non_blocking=True)
    return targets


def _gather(tensors: Sequence[Tensor], dim: int, destination: int | None) -> Tensor:
    return torch.cat([tensor.to(_place(destination)) for tensor in tensors], dim)


def _gather_out(tensors: Sequence[Tensor], target: Tensor, dim: int) -> Tensor:
    return torch.cat([tensor.to(target.device) for tensor in tensors], dim, out=target)
