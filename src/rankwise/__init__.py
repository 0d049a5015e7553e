"""Write a distributed PyTorch test once, run it on any accelerator or on none, and be told why it failed.

PYTEST_DONT_REWRITE: beneath `rankwise exec` this is loaded before pytest, which would warn of that.
"""

# This module imports nothing, not even `typing`: it loads as every watched process and every pytest starts.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from rankwise import memory, staging, virtual
    from rankwise.records.finding import Finding, FindingError
    from rankwise.records.ignoring import ignore
    from rankwise.session.drivers.spawn import spawn
    from rankwise.session.world import World

    __version__: str

__all__ = ["Finding", "FindingError", "World", "ignore", "memory", "spawn", "staging", "virtual"]

_HOMES = {
    "Finding": "records.finding",
    "FindingError": "records.finding",
    "World": "session.world",
    "ignore": "records.ignoring",
    "spawn": "session.drivers.spawn",
}


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    """What is public, whether or not it is loaded, without the internal packages that happen to be."""
    special_names = [name for name in globals() if name.startswith("__")]
    return [*special_names, "__version__", *__all__]
