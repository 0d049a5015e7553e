"""Makes this process cheap to fork, by moving its memory into huge pages.

A fork copies an entry for each page of memory, and the child's exit takes each one apart again. Together that
costs more than a small test. A write in the child still copies only one ordinary page.
"""

import ctypes
import re
from pathlib import Path

_MADV_COLLAPSE = 25
_MOST_BYTES = 2**29
"""A template that is a fork no longer shares the moved memory with its parent."""
_MAPPING = re.compile(
    rb"^(?P<start>\w+)-(?P<end>\w+) rw-p \w+ 00:00 0 +(?:\[heap\])?\n(?:.*\n)+?Anonymous: +(?P<kib>\d+)",
    re.MULTILINE,
)

_libc = ctypes.CDLL(None)


def use_huge_pages() -> None:
    """Linux can do this from 6.1 on, if it has huge pages to spare. Otherwise nothing changes."""
    try:
        mappings = Path("/proc/self/smaps").read_bytes()
    except OSError:
        return
    room = _MOST_BYTES
    for mapping in _MAPPING.finditer(mappings):
        start, end = int(mapping["start"], 16), int(mapping["end"], 16)
        size, used = end - start, int(mapping["kib"]) * 1024
        # One that is mostly empty, such as a thread's stack, would be filled.
        if size <= min(2 * used, room):
            room -= size
            _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), _MADV_COLLAPSE)
