"""Learns what a log has before each line, whichever tool put it there.

Some lines have a known start: pytest's titles and totals, and a traceback's frames. What stands before
one of these is a prefix if other lines start in the same way, apart from their numbers.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

_MAX_PREFIXES = 256
_MAX_PREFIX = 300
_MAX_TRIES = 64
"""For each stretch of the log."""

CLUES = ("===", 'File "', " passed", " failed", "Ran ")
_FRAME = re.compile(r'  File "[^"]+", line \d+, in \S+$')
_KNOWN_START = re.compile(
    r"={3,} (?:test session starts|FAILURES|ERRORS|short test summary info) ={3,}$"
    r"|(?:={3,} )?\b\d+ (?:failed|passed)(?:, \d+ [a-z ]+)* in [\d.]+s(?: \([\d:]+\))?(?: ={3,})?$"
    rf"|Ran \d+ tests? in [\d.]+s$|{_FRAME.pattern}"
)
# These margins are pytest's own, and a rank is read from its prefix.
_NOT_A_PREFIX = re.compile(r"(?:^|(?<=\s))(?:E {3,}|INTERNALERROR> )|\[rank\d+\]:")
_TOKEN = re.compile(r"(?P<time>\d+(?:[-:.,/T]\d+)+)|(?P<number> *\d+)|(?P<gap> +)|[^\d ]+")


class _Prefix(NamedTuple):
    pattern: re.Pattern[str]
    naming_groups: tuple[int, ...]
    """The numbers that tell writers apart, unlike those that count lines or seconds."""


class Prefixes:
    def __init__(self) -> None:
        self._prefixes: list[_Prefix] = []

    def take_off(self, text: str) -> tuple[str, str]:
        """The rest of the line, and a name for its writer, which is empty if it has no prefix."""
        for pattern, naming_groups in self._prefixes:
            if found := pattern.match(text):
                names = [found[group] for group in naming_groups]
                return text[found.end() :], ",".join([pattern.pattern, *names])
        return text, ""

    def learn(self, lines: Sequence[str], *, among: Sequence[str]) -> bool:
        """Looks for a prefix in `lines` that repeats in `among`, and says whether it found one."""
        candidates = dict.fromkeys(filter(None, map(_pattern_before_known_start, lines)))
        found = False
        for text, is_of_a_frame in list(candidates)[:_MAX_TRIES]:
            pattern = re.compile(text)
            matches = list(filter(None, map(pattern.match, among)))
            is_new = all(pattern != prefix.pattern for prefix in self._prefixes)
            if is_new and len(self._prefixes) < _MAX_PREFIXES and _repeats(matches, is_of_a_frame):
                self._prefixes.append(_Prefix(pattern, _naming_groups(pattern, matches)))
                found = True
        self._prefixes.sort(key=lambda prefix: -len(prefix.pattern.pattern))
        return found


def has_prefix(text: str) -> bool:
    """Whether something stands before a known start."""
    return _pattern_before_known_start(text) is not None


def _pattern_before_known_start(text: str) -> tuple[str, bool] | None:
    start = _KNOWN_START.search(text[: _MAX_PREFIX * 4])
    if start is None:
        return None
    before = text[: start.start()]
    if margin := _NOT_A_PREFIX.search(before):
        before = before[: margin.start()]
    is_of_a_frame = bool(_FRAME.match(start[0]))
    if len(before) > _MAX_PREFIX or not re.search(r"\w", before):
        return None
    if is_of_a_frame and before.endswith("  "):
        before = f"{before.rstrip()} "  # The frame may be indented further.
    return _pattern_of(before), is_of_a_frame


def _pattern_of(prefix: str) -> str:
    """A line that has nothing but its prefix has lost the spaces at its end."""
    words = prefix.rstrip()
    parts = []
    for token in _TOKEN.finditer(words):
        if token["time"]:
            parts.append(r"\d+(?:[-:.,/T]\d+)+")
        elif token["number"]:
            parts.append(r" *(\d+)")
        elif token["gap"]:
            parts.append(" +")
        else:
            parts.append(re.escape(token[0]))
    return f"{''.join(parts)}(?:{re.escape(prefix[len(words) :])}|$)"


def _repeats(matches: Sequence[re.Match[str]], is_of_a_frame: bool) -> bool:
    """A logger may put its words before one frame, but only a prefix stands before a whole traceback."""
    rests = {match.string[match.end() :] for match in matches}
    if is_of_a_frame:
        return any(rest.endswith("(most recent call last):") for rest in rests)
    return any(not _KNOWN_START.match(rest) for rest in rests) or len(rests) > 2


def _naming_groups(pattern: re.Pattern[str], matches: Sequence[re.Match[str]]) -> tuple[int, ...]:
    """Writers that take turns need names. A number that only grows is a counter, or they never mix."""
    groups = []
    for group in range(1, pattern.groups + 1):
        values = [int(match[group][:18]) for match in matches]
        if values[0] == values[-1] or values != sorted(values):
            groups.append(group)
    return tuple(groups)
