"""Takes off what CI services, launchers and loggers put before each line of a log."""

import re
from collections.abc import Iterator
from typing import IO, NamedTuple

MAX_LINE = 8192
_SKIP_STEP = 2**20

_ESCAPES = re.compile(r"\x1b(?:\[[0-9;?]{0,40}[A-Za-z]|[_\]][^\x07\x1b]{0,200}\x07)")
_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d{1,9})?"
_TIMESTAMP = re.compile(
    r"(?:[^\t]{1,200}\t[^\t]{1,200}\t\ufeff?(?=\d{4}-))?"  # The job and the step, from `gh run view --log`.
    rf"\[?(?:\d{{4}}-\d\d-\d\d[T ]|[A-Z][a-z]{{2}} [ \d]\d )?{_CLOCK}(?:Z|[+-]\d\d:?\d\d)?\]?(?:[ \t]|$)"
)
_PREFIX = re.compile(
    r"\[(?:rank ?|default|\d{1,6},)(?P<rank>\d{1,6})\](?::|<std(?:out|err)>:) ?"
    r"|(?P<logger>"
    rf"\[?[IWEF]\d{{3,4}} {_CLOCK} +(?:\d+ )?\S{{1,200}}:\d+\] ?"
    rf"|(?:ERROR|WARNING|INFO|CRITICAL) \d\d-\d\d {_CLOCK} \[?\S{{1,200}}:\d+\] ?)"
    r"|\((?P<process>[\w:. -]{1,60} pid=\d+)[^)]{0,40}\) ?"
    r"|(?P<task>\d{1,4}):(?: |$)"  # From `srun --label` or `ctest -V`.
    r"|#\d{1,4} \d{1,6}\.\d{1,3} "  # A step of `docker build`.
)
_RUN_ON = re.compile(r"(?<=[^\s:])(?=\[rank\d+\]:)|(?<= )(?=\[rank\d+\]:(?:[EW]\d{4} | Traceback))")


class Line(NamedTuple):
    text: str
    rank: int | None = None
    writer: str = ""
    """Tells apart the processes and loggers whose lines are mixed."""


def bounded_lines(file: IO[str]) -> Iterator[str]:
    """Each line, cut to `MAX_LINE` characters."""
    while line := file.readline(MAX_LINE):
        yield line
        while line and not line.endswith("\n"):
            line = file.readline(_SKIP_STEP)


def clean(raw: str) -> list[Line]:
    """Usually one line, but a rank may start to write before another has ended its line."""
    if "\x1b" in raw:
        raw = _ESCAPES.sub("", raw)
    text = raw.rstrip()
    while stamp := _TIMESTAMP.match(text):
        text = text[stamp.end() :]
    if text.find("[rank", 1) > 0:
        return [_without_prefixes(part) for part in _RUN_ON.split(text)]
    return [_without_prefixes(text)]


def _without_prefixes(text: str) -> Line:
    rank, writer, start = None, "", 0
    while prefix := _PREFIX.match(text, start):
        start = prefix.end()
        if prefix["rank"]:
            rank = int(prefix["rank"])
        elif prefix["logger"]:
            writer += "logger"
        else:
            writer += prefix["process"] or prefix["task"] or ""
    return Line(text[start:], rank, writer)
