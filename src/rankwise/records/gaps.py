"""How far a run was from its reference, tensor by tensor, as the run record keeps it."""

import msgspec


class Gap(msgspec.Struct, frozen=True):
    """The sizes are relative to the norm of the reference's tensor."""

    step: int
    phase: str
    name: str
    gap: float
    noise: float
    limit: float
    """The largest gap that would have been put down to rounding."""


class Gaps(msgspec.Struct, frozen=True, tag="gaps"):
    points: tuple[Gap, ...]
    """In the order in which the tensors were computed."""
