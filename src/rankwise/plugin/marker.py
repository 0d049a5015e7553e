"""Reads and checks `@pytest.mark.ranks`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import pytest

from rankwise.config.settings import MAX_WORLD_SIZE
from rankwise.devices.capability_names import check_capability_names
from rankwise.dry.plan import MAX_DRY_WORLD_SIZE, DryRun, plan_from
from rankwise.records.ignoring import known_codes
from rankwise.session.device_choice import device_names
from rankwise.session.job import check_world_size
from rankwise.support.errors import UsageError
from rankwise.support.suggest import unknown_name

DESCRIPTION = (
    "ranks(n, *, min, max, devices, requires, backend, timeout, init, reuse, sanitize, dry_run): "
    "run the test in n processes that share a process group."
)

_DEFAULT_SIZE = 2
_SIZE_KEYS = ("n", "min", "max")
_DRY_RUN_KEYS = ("memory", "allocator", "ranks", "per_machine", "allowance")
_NAMES = (str | list[str], "a name or a list of names")
_SWITCH = (bool, "True or False")
_OTHER_KEYS: dict[str, tuple[Any, str]] = {
    "devices": _NAMES,
    "requires": _NAMES,
    "backend": (str, "a backend's name"),
    "timeout": (Annotated[float, msgspec.Meta(ge=0)], "a number of seconds"),
    "init": _SWITCH,
    "reuse": _SWITCH,
    "sanitize": (bool | dict[str, bool], "True or False, or like {'lost-result': False}"),
    "dry_run": (bool | dict[str, Any], "True or False, or like {'memory': '80GiB'}"),
}
"""Each argument's type, and how to say it."""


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
    dry_run: DryRun | None


def read_marker(item: pytest.Item) -> RanksMarker | None:
    """A function's marker is laid over its class's, and that over its module's."""
    marks = []
    for node in item.listchain():
        marks += [mark for mark in reversed(node.own_markers) if mark.name == "ranks"]
    if not marks:
        return None
    given: dict[str, Any] = {}
    try:
        for mark in marks:
            arguments = _arguments(mark)
            if arguments.keys() & _SIZE_KEYS:
                for key in _SIZE_KEYS:
                    given.pop(key, None)
            given.update(arguments)
        return _marker(given)
    except UsageError as error:
        raise UsageError(f"@pytest.mark.ranks: {error}") from None


def _arguments(mark: pytest.Mark) -> dict[str, Any]:
    if len(mark.args) + ("n" in mark.kwargs) > 1:
        raise UsageError("give several world sizes as one list, such as ranks([2, 4])")
    arguments = {}
    if mark.args:
        arguments["n"] = mark.args[0]
    for key, value in mark.kwargs.items():
        if key not in _SIZE_KEYS and key not in _OTHER_KEYS:
            raise unknown_name("argument", key, [*_SIZE_KEYS, *_OTHER_KEYS])
        if value is not None:
            arguments[key] = value
    return arguments


def _marker(given: dict[str, Any]) -> RanksMarker:
    checked = {key: _checked(key, value) for key, value in given.items() if key in _OTHER_KEYS}
    sanitize = checked.get("sanitize")
    switches: dict[str, bool] = {}
    if isinstance(sanitize, dict):
        for name, is_on in sanitize.items():
            for code in known_codes([name]):
                switches[code] = is_on
        sanitize = None
    requires = checked.get("requires", [])
    if isinstance(requires, str):
        requires = [requires]
    dry_run = _dry_run(checked.get("dry_run", False))
    return RanksMarker(
        sizes=_sizes(given, MAX_WORLD_SIZE if dry_run is None else MAX_DRY_WORLD_SIZE),
        devices=device_names(checked["devices"]) if "devices" in checked else None,
        requires=check_capability_names(requires),
        backend=checked.get("backend"),
        timeout=checked.get("timeout"),
        init=checked.get("init", True),
        reuse=checked.get("reuse"),
        sanitize=sanitize,
        switches=switches,
        dry_run=dry_run,
    )


def _dry_run(given: bool | dict[str, Any]) -> DryRun | None:
    """A test runs to its end, to reach its assertions."""
    if isinstance(given, bool):
        return DryRun(steps=None) if given else None
    for key in given.keys() - _DRY_RUN_KEYS:
        raise unknown_name("key of dry_run", key, _DRY_RUN_KEYS)
    return plan_from({**given, "steps": None})


def _checked(key: str, value: object) -> Any:
    kind, wanted = _OTHER_KEYS[key]
    if isinstance(value, set | frozenset):
        value = sorted(value, key=str)  # Test ids must come in the same order in every process.
    elif isinstance(value, float):
        value = float(value)  # msgspec refuses numpy's.
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError:
        raise UsageError(f"{key} must be {wanted}, not {value!r}") from None


def _sizes(given: dict[str, Any], limit: int) -> SizeRange | tuple[int, ...]:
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
        return SizeRange(check_world_size(sizes, limit), sizes)
    if not sizes:
        raise UsageError("the list of world sizes is empty")
    return tuple(dict.fromkeys(check_world_size(size, limit) for size in sizes))
