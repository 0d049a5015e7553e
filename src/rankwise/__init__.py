"""Write a distributed PyTorch test once, run it on any accelerator or on none, and be told why it failed."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rankwise import memory, staging, virtual
    from rankwise.records.ignoring import ignore
    from rankwise.session.drivers.spawn import spawn
    from rankwise.session.world import World

__all__ = ["World", "ignore", "memory", "spawn", "staging", "virtual"]

# Loaded on first use: pytest imports this package in every suite, and training code only wants `staging`.
_HOMES = {"World": "session.world", "ignore": "records.ignoring", "spawn": "session.drivers.spawn"}


def __getattr__(name: str) -> object:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
