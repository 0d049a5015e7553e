"""Which finding codes are switched off in this process."""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterable, Iterator

from rankwise.records.codes import code_names
from rankwise.support.suggest import unknown_name

_lock = threading.Lock()
_depths: Counter[str] = Counter()
_ignored: frozenset[str] = frozenset()


def known_codes(names: Iterable[str]) -> frozenset[str]:
    codes = frozenset(str(name).strip().lower().replace("_", "-") for name in names)
    for unknown in sorted(codes - code_names()):
        raise unknown_name("finding code", unknown, code_names())
    return codes


def ignored_codes() -> frozenset[str]:
    return _ignored


@contextlib.contextmanager
def ignore(*codes: str) -> Iterator[None]:
    """Switch finding codes off for a block. It covers every thread, since backward runs on its own."""
    checked = known_codes(codes)
    _change(checked, 1)
    try:
        yield
    finally:
        _change(checked, -1)


def _change(codes: frozenset[str], step: int) -> None:
    global _ignored
    with _lock:
        _depths.update(dict.fromkeys(codes, step))
        _ignored = frozenset(+_depths)
