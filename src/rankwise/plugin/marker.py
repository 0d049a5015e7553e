"""Reads and checks `@pytest.mark.ranks`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pytest

from rankwise.config.settings import MAX_WORLD_SIZE
from rankwise.devices.capability_names import check_capability_names
from rankwise.records.ignoring import known_codes
from rankwise.session.device_choice import device_names
from rankwise.session.job import check_world_size
from rankwise.support.errors import UsageError
from rankwise.support.suggest import unknown_name

DESCRIPTION = (
    "ranks(n, *, min, max, devices, requires, backend, timeout, init, reuse, sanitize): "
    "run the test in n processes that share a process group."
)

_DEFAULT_SIZE = 2
_SIZE_KEYS = ("n", "min", "max")
_KEYS = (*_SIZE_KEYS, "devices", "requires", "backend", "timeout", "init", "reuse", "sanitize")


@dataclass(frozen=True)
class SizeRange:
    least: int
    most: int

    def fit(self, devices: int) -> int:
        return max(self.least, min(devices, self.most))


@dataclass(frozen=True)
class RanksMarker:
    """None stands for the project's default."""

    sizes: SizeRange | tuple[int, ...]
    devices: tuple[str, ...] | None
    requires: tuple[str, ...]
    backend: str | None
    timeout: float | None
    init: bool
    reuse: bool | None
    sanitize: bool | None
    switches: Mapping[str, bool]
    """Finding codes that the test turns on or off."""


def read_marker(item: pytest.Item) -> RanksMarker | None:
    """A function's marker is laid over its class's, and that over its module's."""
    marks = [mark for node in reversed(list(item.iter_parents())) for mark in reversed(node.own_markers)]
    given: dict[str, Any] | None = None
    try:
        for mark in (mark for mark in marks if mark.name == "ranks"):
            arguments = _arguments(mark)
            replaced = _SIZE_KEYS if arguments.keys() & _SIZE_KEYS else ()
            given = {key: value for key, value in (given or {}).items() if key not in replaced} | arguments
        return None if given is None else _check(given)
    except UsageError as error:
        raise UsageError(f"@pytest.mark.ranks: {error}") from None


def _arguments(mark: pytest.Mark) -> dict[str, Any]:
    if len(mark.args) + ("n" in mark.kwargs) > 1:
        raise UsageError("give several world sizes as one list, such as ranks([2, 4])")
    for key in mark.kwargs:
        if key not in _KEYS:
            raise unknown_name("argument", key, _KEYS)
    arguments = {key: value for key, value in mark.kwargs.items() if value is not None}
    return arguments | ({"n": mark.args[0]} if mark.args else {})


def _check(given: dict[str, Any]) -> RanksMarker:
    sanitize = given.get("sanitize")
    switches: dict[str, bool] = {}
    if isinstance(sanitize, Mapping):
        for name, is_on in sanitize.items():
            switches |= dict.fromkeys(known_codes([name]), _typed({name: is_on}, name, bool, "True or False"))
        sanitize = None
    elif not isinstance(sanitize, bool | None):
        raise UsageError(f"sanitize must be True, False or like {{'lost-result': False}}, not {sanitize!r}")
    timeout = _typed(given, "timeout", int | float, "a number of seconds")
    if timeout is not None and (isinstance(timeout, bool) or not timeout >= 0):
        raise UsageError(f"timeout must be a number of seconds, not {timeout!r}")
    return RanksMarker(
        sizes=_sizes(given),
        devices=device_names(_names(given, "devices")) if "devices" in given else None,
        requires=check_capability_names(_names(given, "requires")),
        backend=_typed(given, "backend", str, "a backend's name"),
        timeout=timeout,
        init=_typed(given, "init", bool, "True or False") is not False,
        reuse=_typed(given, "reuse", bool, "True or False"),
        sanitize=sanitize,
        switches=switches,
    )


def _typed(given: dict[str, Any], key: str, kind: Any, wanted: str) -> Any:
    if key in given and not isinstance(given[key], kind):
        raise UsageError(f"{key} must be {wanted}, not {given[key]!r}")
    return given.get(key)


def _names(given: dict[str, Any], key: str) -> list[str]:
    names = given.get(key, [])
    names = [names] if isinstance(names, str) else names
    if not isinstance(names, list | tuple | set | frozenset) or not all(isinstance(n, str) for n in names):
        raise UsageError(f"{key} must be a name or a list of names, not {given[key]!r}")
    return sorted(names) if isinstance(names, set | frozenset) else list(names)


def _sizes(given: dict[str, Any]) -> SizeRange | tuple[int, ...]:
    if given.keys() & {"min", "max"}:
        if "n" in given:
            raise UsageError("give a world size, or min and max, but not both")
        most = check_world_size(given.get("max", MAX_WORLD_SIZE))
        least = check_world_size(given.get("min", min(_DEFAULT_SIZE, most)))
        if least > most:
            raise UsageError(f"min={least} is more than max={most}")
        return SizeRange(least, most)
    sizes = given.get("n", _DEFAULT_SIZE)
    if not isinstance(sizes, list | tuple | range):
        return SizeRange(check_world_size(sizes), sizes)
    if not sizes:
        raise UsageError("the list of world sizes is empty")
    return tuple(dict.fromkeys(map(check_world_size, sizes)))
