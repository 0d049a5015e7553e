"""A limit on memory, which may be a sum of named terms."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from rankwise.memory.analysis.kind import Kind
from rankwise.support.errors import UsageError
from rankwise.support.units import parse_size


class Term(NamedTuple):
    formula: str
    bytes: int
    kind: Kind | None = None
    """None for slack, which covers whatever has no term of its own."""
    is_later: bool = False
    """Counts only once the optimizer has stepped."""


class Waste(NamedTuple):
    """Memory that torch is known to hold without need. A miss that it explains is a warning, not an error."""

    bytes: int
    kind: Kind
    cause: str


@dataclass(frozen=True)
class Budget:
    terms: tuple[Term, ...]
    at_end: bool = False
    """Bounds what is left when the phase ends, not its peak."""
    tolerance: int = 0
    """Bytes by which it may be missed."""
    waste: Waste | None = None

    @property
    def is_computed(self) -> bool:
        return all(term.formula for term in self.terms)

    @property
    def bytes(self) -> int:
        """The bound for the first step."""
        return sum(term.bytes for term in self.terms if not term.is_later)

    @property
    def later_bytes(self) -> int:
        """The bound for later steps, which begin with the optimizer's state in place."""
        return sum(term.bytes for term in self.terms)


Limit = Budget | int | float | str


def as_budget(limit: Limit) -> Budget:
    if isinstance(limit, Mapping):
        raise UsageError("a budget for each phase goes in phases=")
    return limit if isinstance(limit, Budget) else Budget((Term("", parse_size(limit)),))
