"""Memory budgets, tracking and snapshots."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rankwise.memory.budget import Budget
    from rankwise.memory.fsdp import FsdpBudget, fsdp_budget
    from rankwise.memory.tracker import Tracker, current, track
    from rankwise.memory.usage import Usage
    from rankwise.records.errors import FindingError

__all__ = ["Budget", "FindingError", "FsdpBudget", "Tracker", "Usage", "current", "fsdp_budget", "track"]

# Loaded on first use, because snapshots are read without torch.
_HOMES = {
    "Budget": "memory.budget",
    "FindingError": "records.errors",
    "FsdpBudget": "memory.fsdp",
    "Tracker": "memory.tracker",
    "Usage": "memory.usage",
    "current": "memory.tracker",
    "fsdp_budget": "memory.fsdp",
    "track": "memory.tracker",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"rankwise.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
