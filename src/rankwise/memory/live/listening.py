"""Where trackers send their warnings and curves: to the test or the rank that is running, if there is one."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from rankwise.records.finding import Finding
from rankwise.records.run import MemoryCurve


class Listener(NamedTuple):
    report: Callable[[Finding], None]
    attach: Callable[[MemoryCurve], None]
    rank: int | None = None


def _warn(finding: Finding) -> None:
    """Nearly all code has a spike, which is no reason to warn a program that only measures."""
    if finding.code != "memory-spike":
        warnings.warn(str(finding), RuntimeWarning, stacklevel=3)


listeners = [Listener(_warn, lambda _curve: None)]
"""Only the last one hears."""


def on_rank(finding: Finding, rank: int | None) -> Finding:
    if rank is None:
        return finding
    return replace(
        finding, ranks=(rank,), locations=tuple(replace(at, rank=rank) for at in finding.locations)
    )
