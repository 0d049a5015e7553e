"""Finds memory that grows from each step to the next."""

from collections import defaultdict
from collections.abc import Sequence

import msgspec
import numpy as np

from rankwise.memory.analysis.holdings import (
    holdings_of,
    lines_without_location,
    locations_of,
    module_of_largest,
)
from rankwise.memory.analysis.kind import Kind
from rankwise.memory.analysis.trace import Mask, Numbers, Trace
from rankwise.records.finding import Finding, Severity
from rankwise.support.units import format_size

MIN_STEPS = 4
MIN_GROWTH_BYTES = 1024
"""For each step. A list of scalar losses stays below it."""

_CANDIDATE_LINES = 50


def find_leak(
    trace: Trace, step_ends: Sequence[int], where: str, *, severity: Severity, is_local: bool
) -> Finding | None:
    """Only regular growth counts, so that lazy state and a cache that fills up are no leak."""
    if len(step_ends) < MIN_STEPS:
        return None
    ends = np.array(step_ends, np.int64)
    steps = len(ends) - 1
    counted = trace.kinds != Kind.OPTIMIZER
    level = _level_at(trace, counted, ends)
    if level[-1] - level[0] < MIN_GROWTH_BYTES * steps:
        return None
    kept = counted & (trace.born > ends[0]) & (trace.born <= ends[-1]) & (trace.freed > ends[-1])
    holdings, is_in_each = [], True
    kinds = np.where(trace.kinds == Kind.TEMPORARIES, Kind.OTHER, trace.kinds)
    for rows in _rows_by_source(trace, kept):
        growth = np.diff(_level_at(trace, rows & counted, ends))
        if _is_steady(growth):
            is_in_each &= bool(growth.all())
            largest = holdings_of(trace, rows & kept, kinds)[0]
            holdings.append(msgspec.structs.replace(largest, bytes=int(growth.mean()), count=1))
    holdings.sort(key=lambda holding: -holding.bytes)
    total = sum(holding.bytes for holding in holdings)
    if total < MIN_GROWTH_BYTES:
        return None
    each = f"in each of {steps} steps" if is_in_each else f"a step on average over {steps} steps"
    return Finding(
        code="memory-leak",
        severity=severity,
        message=f"memory {where} grew by {format_size(total)} {each}",
        locations=locations_of(holdings, is_local=is_local),
        details="\n".join(lines_without_location(holdings)),
        hint="something keeps these tensors, or a result whose graph saved them. "
        "Keep tensor.item() or tensor.detach().cpu(), or clear the container.",
        responsible=module_of_largest(holdings),
    )


def _is_steady(growth: Numbers) -> bool:
    """Whether it rises in every nth step, from the first half of the run to its end."""
    rises = np.flatnonzero(growth > 0)
    if len(rises) < MIN_STEPS - 1 or (growth < 0).any() or 2 * rises[0] >= len(growth):
        return False
    return np.array_equal(rises, np.arange(rises[0], len(growth), rises[1] - rises[0]))


def _level_at(trace: Trace, rows: Mask, positions: Numbers) -> Numbers:
    change = np.zeros(len(positions) + 1, np.int64)
    np.add.at(change, np.searchsorted(positions, trace.born[rows]), trace.size[rows])
    np.subtract.at(change, np.searchsorted(positions, trace.freed[rows]), trace.size[rows])
    return np.cumsum(change[:-1])


def _rows_by_source(trace: Trace, kept: Mask) -> list[Mask]:
    """All the rows of each line and operator, for those that keep the most."""
    numbers: defaultdict[object, int] = defaultdict(lambda: len(numbers))
    line = np.array([numbers[origin.route, origin.what] for origin in trace.origins])[trace.origin]
    sizes = np.bincount(line[kept], weights=trace.size[kept])
    return [line == number for number in np.argsort(-sizes)[:_CANDIDATE_LINES] if sizes[number]]
