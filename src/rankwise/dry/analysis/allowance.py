"""What a GPU process needs beside its tensors. docs/dry-run.md says where each figure comes from."""

from rankwise.dry.allocator.settings import MIB

_CONTEXT = 700 * MIB
_WORKSPACES = 100 * MIB
_COMMUNICATOR = 500 * MIB


def estimate_allowance(communicators: int) -> dict[str, int]:
    allowance = {"the context": _CONTEXT, "workspaces": _WORKSPACES}
    if communicators:
        plural = "s" if communicators > 1 else ""
        allowance[f"{communicators} communicator{plural}"] = communicators * _COMMUNICATOR
    return allowance
