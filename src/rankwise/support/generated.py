"""Inductor's generated files, and the comments in them that say which lines of a program a line came from."""

import functools
import json
import linecache
import re

_GENERATED = re.compile(r"[/\\]([a-z2-7]{2})[/\\]c\1[a-z2-7]{49}\.py$")
_ORIGIN = "# origin: "


@functools.lru_cache(maxsize=8192)
def is_generated(filename: str) -> bool:
    """Inductor names each file by its hash, wherever its cache is."""
    return _GENERATED.search(filename) is not None


def origin_comment(innermost_first: list[tuple[str, int]]) -> str:
    """It holds for all that follows it in its function, as far as the next one."""
    return _ORIGIN + json.dumps(innermost_first)


@functools.lru_cache(maxsize=8192)
def origin_of(filename: str, number: int) -> tuple[tuple[str, int], ...]:
    """Innermost first. Empty if Inductor did not know, or the file is not on this machine."""
    for text in reversed(linecache.getlines(filename)[:number]):
        text = text.lstrip()
        if text.startswith(_ORIGIN):
            return tuple((path, at) for path, at in json.loads(text.removeprefix(_ORIGIN)))
        if text.startswith("def "):
            break
    return ()
