"""What one rank records. These types are also the stored reference: add fields with defaults, remove none."""

from typing import Literal

import msgspec

from rankwise.support.frames import Line

Phase = Literal["init", "input", "forward", "gradient", "update"]

Form = Literal["plain", "partial", "padded"]
"""`partial` is a term of a sum over ranks. `padded` has zeros where other ranks hold the values."""

LONGEST_AXIS = 2**19
"""A longer axis is summarised by one total."""

REPEATS = 2
"""Of the reference, to measure its noise."""
RUNS_FOR_A_REFERENCE = 1 + REPEATS

_BYTES_PER_INDEX = 16


def kept_length(length: int) -> int:
    return length if length <= LONGEST_AXIS else 1


class Summary(msgspec.Struct, frozen=True, array_like=True):
    """For each index along each axis, the sum of the values there and the sum of their magnitudes.

    Sums, unlike hashes, can be joined and added as the tensors would be, wherever they were cut.
    """

    shape: tuple[int, ...]
    """A scalar has the shape (1,)."""
    dtype: str
    sums: bytes
    """Little-endian float64, in two rows: values and magnitudes, each axis after the last."""
    norm: float
    nans: int = 0
    infinities: int = 0
    """Both count as zero in the sums."""
    form: Form = "plain"

    def __post_init__(self) -> None:
        expected = _BYTES_PER_INDEX * sum(map(kept_length, self.shape))
        if not self.shape or min(self.shape) < 0 or len(self.sums) != expected:
            raise ValueError("a summary does not fit its shape")


class Key(msgspec.Struct, frozen=True, array_like=True):
    step: int
    """From 1. What follows the last optimizer step has the next number."""
    phase: Phase
    name: str
    """A module's for `input` and `forward`, and otherwise a parameter's or a buffer's."""
    slot: str = ""
    """Which of a call's tensors, such as `0` or `logits`."""
    call: int = 0
    """Counts the calls of one module within one call of the model."""
    is_evaluation: bool = False
    """Gradients were off."""

    @property
    def is_activation(self) -> bool:
        return self.phase in ("input", "forward")


class TensorEntry(msgspec.Struct, frozen=True, array_like=True):
    key: Key
    summary: Summary
    line: Line | None = None
    drew: bool = False
    """The call drew random numbers."""
    settings: dict[str, str] = {}
    """Of an update: the optimizer's, for this parameter. Empty if no optimizer holds it."""
    base_norm: float = 0.0
    """Of an update: the norm of the tensor that it changed."""


class ModuleInfo(msgspec.Struct, kw_only=True):
    name: str
    kind: str
    parent: str | None = None
    caller: str | None = None
    was_called: bool = False
    first_step: int = 1
    is_later_model: bool = False
    """It is outermost, and an earlier model has the same names inside. So its own name is put before them."""
    definition: Line | None = None
    """Its `forward`, if the user wrote it."""


class TensorPlace(msgspec.Struct, kw_only=True):
    """One place where a parameter or buffer is held. Tied places share the name."""

    name: str
    path: str = ""
    """The name by way of this place."""
    module: str
    """Empty for a parameter that only an optimizer holds."""
    attribute: str
    is_parameter: bool
    is_used: bool = False
    """Its module was called on this rank, or it had a gradient."""
    whole_shape: tuple[int, ...] = ()


class RankRecording(msgspec.Struct, kw_only=True):
    rank: int
    modules: list[ModuleInfo] = []
    tensors: list[TensorPlace] = []
    entries: list[TensorEntry] = []
    steps: int = 0
    was_cut_short: bool = False
    """The program went on to more steps than were asked for."""
    full_at_step: int | None = None
    """From this step on there was no room for inputs and outputs."""


class RunConditions(msgspec.Struct, frozen=True, kw_only=True):
    """What must be the same for the reference and the run."""

    steps: int = 8
    same_weights: bool = False
    no_dropout: bool = False
