"""Memory budgets, tracking and snapshots."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rankwise.memory.analysis.budget import Budget
    from rankwise.memory.analysis.usage import Usage
    from rankwise.memory.fsdp.budgets import FsdpBudget, fsdp_budget
    from rankwise.memory.live.tracker import Tracker, current, track
    from rankwise.records.finding import FindingError

__all__ = ["Budget", "FindingError", "FsdpBudget", "Tracker", "Usage", "current", "fsdp_budget", "track"]

# Loaded on first use, because snapshots are read without torch.
_HOMES = {
    "Budget": "memory.analysis.budget",
    "FindingError": "records.finding",
    "FsdpBudget": "memory.fsdp.budgets",
    "Tracker": "memory.live.tracker",
    "Usage": "memory.analysis.usage",
    "current": "memory.live.tracker",
    "fsdp_budget": "memory.fsdp.budgets",
    "track": "memory.live.tracker",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"rankwise.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
