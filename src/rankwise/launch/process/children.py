"""Repeats this process's set-up in the children that `multiprocessing` starts as new interpreters."""

import functools
from collections.abc import Callable
from multiprocessing import spawn
from typing import Any

_steps: dict[str, Callable[[], object]] = {}


def pass_on(name: str, step: Callable[[], object]) -> None:
    """Have each child, and its children, call `step` before importing the program. It must be picklable."""
    if not _steps:
        _extend_preparation()
    _steps[name] = step


class _Steps:
    def __reduce__(self) -> tuple[Any, ...]:
        return _take_steps, (dict(_steps),)


def _take_steps(steps: dict[str, Callable[[], object]]) -> None:
    for name, step in steps.items():
        step()
        pass_on(name, step)


def _extend_preparation() -> None:
    """A child unpickles this data first of all, and ignores the keys that it does not know."""
    describe = spawn.get_preparation_data

    @functools.wraps(describe)
    def get_preparation_data(name: str) -> dict[str, Any]:
        return {**describe(name), "rankwise": _Steps()}

    spawn.get_preparation_data = get_preparation_data
