"""Takes off what CI services, launchers and loggers put before each line of a log."""

import re
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

from rankwise.triage.readers.prefixes import CLUES, Prefixes, has_prefix

MAX_LINE = 8192
_SKIP_STEP = 2**20

# PowerShell's `>>` appends UTF-16 to any file. Without these, all of it that is ASCII reads as it should.
_PADDING = re.compile("^\0?\ufffd\ufffd|\0")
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
_CLUE = re.compile("|".join(CLUES))
_RUN_ON = re.compile(r"(?<=[^\s:])(?=\[rank\d+\]:)|(?<= )(?=\[rank\d+\]:(?:[EW]\d{4} | Traceback))")


class Line(NamedTuple):
    text: str
    rank: int | None = None
    writer: str = ""
    """Tells apart the processes and loggers whose lines are mixed."""
    task: str = ""
    """Tells apart the containers or tasks, each of which may have a test run of its own."""


def bounded_lines(file: IO[str]) -> Iterator[str]:
    """Each line, cut to `MAX_LINE` characters."""
    while line := file.readline(MAX_LINE):
        yield line
        while line and not line.endswith("\n"):
            line = file.readline(_SKIP_STEP)


def clean(raw: str, prefixes: Prefixes | None = None) -> list[Line]:
    """Usually one line, but a rank may start to write before another has ended its line."""
    if "\0" in raw:
        raw = _PADDING.sub("", raw)
    if "\x1b" in raw:
        raw = _ESCAPES.sub("", raw)
    text = _without_timestamps(raw.rstrip())
    task = ""
    if prefixes is not None:
        text, task = prefixes.take_off(text)
        if task:
            text = _without_timestamps(text)
    if text.find("[rank", 1) > 0:
        return [_without_prefixes(part, task) for part in _RUN_ON.split(text)]
    return [_without_prefixes(text, task)]


def learn_prefixes(prefixes: Prefixes, stretch: Sequence[str], following: Sequence[str]) -> bool:
    """Says whether this stretch of a log has a prefix that is new."""
    whole = "".join(stretch).replace("\0", "")
    if not any(clue in whole for clue in CLUES):
        return False
    telling = [raw for raw in stretch if _CLUE.search(raw.replace("\0", ""))]
    unknown = []
    for raw in telling:
        if has_prefix(clean(raw, prefixes)[0].text):
            unknown.append(_bare(raw))
    return bool(unknown) and prefixes.learn(unknown, among=[_bare(raw) for raw in (*stretch, *following)])


def _bare(raw: str) -> str:
    return _without_timestamps(_ESCAPES.sub("", _PADDING.sub("", raw)).rstrip())


def _without_timestamps(text: str) -> str:
    while stamp := _TIMESTAMP.match(text):
        text = text[stamp.end() :]
    return text


def _without_prefixes(text: str, task: str) -> Line:
    rank, writer, start = None, "", 0
    while prefix := _PREFIX.match(text, start):
        start = prefix.end()
        if prefix["rank"]:
            rank = int(prefix["rank"])
        elif prefix["logger"]:
            writer += "logger"
        elif prefix["process"]:
            writer += prefix["process"]
        elif prefix["task"]:
            task += prefix["task"]
    return Line(text[start:], rank, writer, task)
