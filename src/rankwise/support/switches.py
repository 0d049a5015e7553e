"""Process-wide switches that several users can hold at once, as nested memory trackers do."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass


@dataclass
class _Held:
    switch: Callable[[bool], object]
    users: int = 0


_lock = threading.RLock()
_held: dict[str, _Held] = {}


def is_held(name: str) -> bool:
    return name in _held


@contextlib.contextmanager
def shared(name: str, switch: Callable[[bool], object]) -> Iterator[None]:
    """On from the first user's entry to the last user's exit."""
    with _lock:
        if name not in _held:
            switch(True)
            _held[name] = _Held(switch)
        held = _held[name]
        held.users += 1
    try:
        yield
    finally:
        with _lock:
            held.users -= 1
            if held.users == 0 and _held.get(name) is held:
                _held.pop(name).switch(False)


def _forget_in_child() -> None:
    """A fork never leaves its parent's `with` blocks, so it would keep them on for ever."""
    global _lock
    _lock = threading.RLock()
    while _held:
        _held.popitem()[1].switch(False)


os.register_at_fork(after_in_child=_forget_in_child)
