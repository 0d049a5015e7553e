"""The reference, as it is kept in memory and in the file that `--save` writes. Reading it runs no code."""

from pathlib import Path
from typing import Annotated

import msgspec

from rankwise.compare.recording import Key, RankRecording, RunConditions
from rankwise.support.errors import UsageError
from rankwise.support.files import write_atomically

FORMAT = 1
_KIND = "rankwise-reference"
_LARGEST_FILE = 8 * 2**30


class _Header(msgspec.Struct, kw_only=True):
    kind: str
    format: int


class Reference(_Header, kw_only=True):
    kind: str = _KIND
    format: int = FORMAT
    device: str
    torch: str = ""
    conditions: RunConditions
    recordings: Annotated[list[RankRecording], msgspec.Meta(min_length=1)]
    noise: list[tuple[Key, float]]


def save_reference(path: Path, reference: Reference) -> None:
    write_atomically(path, msgspec.msgpack.encode(reference))


def load_reference(path: Path) -> Reference:
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise UsageError(f"{path} is larger than the limit of {_LARGEST_FILE:,} bytes")
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    try:
        header = msgspec.msgpack.decode(data, type=_Header)
        if header.kind == _KIND and header.format == FORMAT:
            return msgspec.msgpack.decode(data, type=Reference)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is damaged, or is not from `rankwise compare --save`: {error}") from error
    if header.kind != _KIND:
        raise UsageError(f"{path} is not from `rankwise compare --save`")
    raise UsageError(f"{path} has format {header.format}, and this Rankwise reads format {FORMAT}")
