"""Reads a Python file so that writing it back changes no byte, and decides whether it is worth parsing."""

import io
import re
import tokenize
from pathlib import Path
from typing import NamedTuple

MAX_SOURCE_BYTES = 4 * 2**20
LINE_END = re.compile(r"\r\n?|\n")

_WORDS = (
    b"cuda",
    b"nccl",
    b"xpu",
    b"xccl",
    b"autocast",
    b"accelerator",
    b"get_device_module",
    b"gradscaler",
    b"xfail",
    b"expectedfailure",
)
_CAPABILITY = re.compile(rb"(?<![a-z])sm_?(?:at_least|\d\d)|ampere|hopper|blackwell|[ah]100")
_PHRASES = (
    (b"world", re.compile(rb"""world_?size["'\]\s]*(?::\s*int\s*)?=\s*["']?\d|def world_size""")),
    (b"torch", re.compile(rb"spawn|start_processes|init_process_group|init_device_mesh|launchconfig")),
    (b"torch", re.compile(rb"[\r\n:;][ \t]*(?:\w+\.)*(?:device|stream)\(")),
    (b"_gpu", re.compile(rb"(?:requires?|needs?|only|unless|no|not)_(?:\w+_)?gpu")),
    (b"skip", _CAPABILITY),
    (b"paramet", _CAPABILITY),
    (b"require", re.compile(rb"requires?_(?:sm|ampere|hopper|blackwell|[ah]100)")),
)
_TEST = re.compile(rb"class\s[^:]{0,300}test|def\s+test")
_CLASS_OR_DECORATOR = re.compile(rb"[\r\n][ \t]*(@|class\b|def\b|async\b)")


class SourceError(Exception):
    """The file cannot be checked."""

    def __init__(self, reason: str, line: int = 1, column: int = 1) -> None:
        super().__init__(reason)
        self.line = line
        self.column = column


class Source(NamedTuple):
    text: str
    """With its own line ends, and without a byte order mark."""
    encoding: str


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_SOURCE_BYTES + 1)
    except OSError as error:
        reason = "the folder cannot be listed" if path.is_dir() else error.strerror
        raise SourceError(f"cannot read it: {reason}") from error
    if len(data) > MAX_SOURCE_BYTES:
        raise SourceError(f"it is larger than the limit of {MAX_SOURCE_BYTES:,} bytes")
    return data


def decode(data: bytes) -> Source:
    if b"\0" in data:
        raise SourceError("it is UTF-16 or binary, which Python cannot run; save it as UTF-8")
    try:
        encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
        return Source(data.decode(encoding), encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SourceError(f"it is not {error.encoding} text; declare its encoding", line) from error
    except (SyntaxError, LookupError) as error:
        raise SourceError(str(error)) from error


def is_relevant(data: bytes) -> bool:
    """False only if no rule could find anything."""
    lowered = data.lower().replace(b"\0", b"")
    if any(word in lowered for word in _WORDS):
        return True
    if any(word in lowered and phrase.search(lowered) for word, phrase in _PHRASES):
        return True
    return b"test" in lowered and bool(_TEST.search(lowered)) and _decorates_a_class(lowered)


def _decorates_a_class(data: bytes) -> bool:
    return b"@class" in b"".join(_CLASS_OR_DECORATOR.findall(b"\n" + data))
