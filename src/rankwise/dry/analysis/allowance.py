"""What a GPU process needs beside its tensors. docs/measurements.md says where each figure comes from."""

from rankwise.dry.allocator.settings import MIB

_CONTEXT = 767 * MIB
_WORKSPACES = 65 * MIB
_NCCL_ITSELF = 174 * MIB
_COMMUNICATOR = 390 * MIB
_PEER_BUFFERS = 250 * MIB
"""For each communicator. This one is an estimate; the others were measured on an H100."""


def estimate_allowance(communicators: int) -> dict[str, int]:
    allowance = {"the context": _CONTEXT, "workspaces": _WORKSPACES}
    if communicators:
        plural = "s" if communicators > 1 else ""
        size = _NCCL_ITSELF + communicators * (_COMMUNICATOR + _PEER_BUFFERS)
        allowance[f"{communicators} communicator{plural}"] = size
    return allowance
