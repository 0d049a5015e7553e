"""Sizes in bytes, as people type and read them."""

import re
from decimal import Decimal

from rankwise.support.errors import UsageError

_SIZE = re.compile(r"(\d{1,20}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?)(b?)|b|bytes?)?", re.IGNORECASE)


def parse_size(size: int | float | str) -> int:
    """Bytes in `200MiB`, `1.5 GB` or `512m`. `MB` is 10^6; `MiB` and a bare `m` are 2^20, as in Docker."""
    if isinstance(size, int | float) and not isinstance(size, bool) and 0 <= size < float("inf"):
        return int(size)
    match = _SIZE.fullmatch(size.strip().replace("_", "")) if isinstance(size, str) else None
    if match is None:
        raise UsageError(f"{size!r} is not a size; write it like '200MiB', '1.5 GB' or '512m'")
    number, prefix, binary, suffix = match.groups()
    base = 1000 if suffix and not binary else 1024
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(Decimal(number) * base**power)


def format_size(size: float) -> str:
    if abs(size) < 1024:
        return f"{size:.0f} B"
    for unit in ("KiB", "MiB", "GiB"):
        size /= 1024
        if abs(size) < 1024:
            return f"{size:.1f} {unit}"
    return f"{size / 1024:.1f} TiB"
