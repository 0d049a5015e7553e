"""`PYTORCH_ALLOC_CONF`, as far as it decides what the device's allocator reserves."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from rankwise.support.errors import UsageError

MIB = 2**20
VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
"""The first that is set counts."""

_INTERVALS = 16
"""Between the powers of two from 1 MiB to 64 GiB."""
_ENTRY = re.compile(r"(\w+):(\[[^\]]*\]|[^,\[\]]+)(?:,|$)")


@dataclass(frozen=True)
class AllocatorSettings:
    is_expandable: bool = False
    max_split_size: int | None = None
    max_non_split_rounding: int | None = None
    large_segment_size: int = 20 * MIB
    divisions: tuple[int, ...] = (0,) * _INTERVALS
    """For each interval, into how many steps sizes are rounded."""
    collection_threshold: float = 0.0
    fraction: float = 1.0
    """Of the device's memory that the process allows itself."""
    backend: str = "native"

    @property
    def name(self) -> str:
        return "expandable" if self.is_expandable else "classic"


def settings_in(environment: Mapping[str, str]) -> AllocatorSettings:
    return parse_settings(next((environment[name] for name in VARIABLES if name in environment), ""))


def parse_settings(text: str) -> AllocatorSettings:
    """Keys that concern pinned memory or CUDA graphs are passed over."""
    settings, rest = AllocatorSettings(), "".join(text.split())
    while rest:
        entry = _ENTRY.match(rest)
        if entry is None:
            raise UsageError(f"PYTORCH_ALLOC_CONF must be a list of key:value, but has {rest!r}")
        try:
            settings = _with_entry(settings, entry[1], entry[2])
        except ValueError:
            raise UsageError(f"PYTORCH_ALLOC_CONF cannot set {entry[1]} to {entry[2]!r}") from None
        rest = rest[entry.end() :]
    return settings


def _with_entry(settings: AllocatorSettings, key: str, value: str) -> AllocatorSettings:
    match key:
        case "expandable_segments":
            return replace(settings, is_expandable=bool(("False", "True").index(value)))
        case "max_split_size_mb":
            return replace(settings, max_split_size=_mebibytes(value))
        case "max_non_split_rounding_mb":
            return replace(settings, max_non_split_rounding=_mebibytes(value))
        case "large_segment_size_mb":
            return replace(settings, large_segment_size=_mebibytes(value))
        case "roundup_power2_divisions":
            return replace(settings, divisions=_divisions(value))
        case "garbage_collection_threshold":
            return replace(settings, collection_threshold=_share(value))
        case "per_process_memory_fraction":
            return replace(settings, fraction=_share(value))
        case "backend":
            return replace(settings, backend=value)
    return settings


def _mebibytes(value: str) -> int:
    """A segment is shared by requests of up to 10 MiB, so torch allows no smaller size."""
    if int(value) <= 10:
        raise ValueError(value)
    return int(value) * MIB


def _share(value: str) -> float:
    if not 0 <= float(value) <= 1:
        raise ValueError(value)
    return float(value)


def _divisions(value: str) -> tuple[int, ...]:
    """One number for all sizes, or a list such as `[256:1,512:2,>:8]` with sizes in MiB."""
    if not value.startswith("["):
        return (_power_of_two(value),) * _INTERVALS
    divisions, last = [0] * _INTERVALS, -1
    for entry in value[1:-1].split(","):
        size, count = entry.split(":")
        if size == ">":
            first, last = last + 1, _INTERVALS - 1
        else:
            index = min(max(_power_of_two(size).bit_length() - 1, 0), _INTERVALS - 1)
            first, last = (0 if last < 0 else index), index
        divisions[first : last + 1] = [_power_of_two(count)] * (last + 1 - first)
    return tuple(divisions)


def _power_of_two(value: str) -> int:
    number = int(value)
    if number < 0 or number & (number - 1):
        raise ValueError(value)
    return number
