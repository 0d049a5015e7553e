"""The run record: JSON Lines, written as the run goes so that a kill loses at most one line."""

import codecs
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import msgspec

from rankwise.records.run import Environment, Outcome, Run
from rankwise.support.errors import UsageError
from rankwise.support.files import write_atomically

FORMAT = 1
MAX_LINE_BYTES = 256 * 2**20


class _Start(msgspec.Struct, tag="run"):
    format: int
    environment: Environment


class _End(msgspec.Struct, tag="end"):
    exit_status: int


class _Format(msgspec.Struct, tag="run"):
    format: int


def encode(value: object) -> bytes:
    """JSON, also for text with lone surrogates, which file names and test output can hold."""
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        return msgspec.json.encode(_without_surrogates(msgspec.to_builtins(value)))


def _without_surrogates(value: object) -> object:
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {_without_surrogates(key): _without_surrogates(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_surrogates(item) for item in value]
    return value


class RecordWriter:
    def __init__(self, path: Path, environment: Environment) -> None:
        write_atomically(path, encode(_Start(FORMAT, environment)) + b"\n")
        self._file = path.open("ab", buffering=0)

    def add(self, outcome: Outcome) -> None:
        self._file.write(encode(outcome) + b"\n")

    def close(self, exit_status: int) -> None:
        with self._file:
            self._file.write(encode(_End(exit_status)) + b"\n")


def write_record(path: Path, run: Run) -> None:
    end = [] if run.exit_status is None else [_End(run.exit_status)]
    entries = [_Start(FORMAT, run.environment), *run.outcomes, *end]
    write_atomically(path, b"".join(encode(entry) + b"\n" for entry in entries))


def read_record(path: Path) -> Run:
    try:
        with path.open("rb") as file:
            return parse_record(file, str(path))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error


def parse_record(file: IO[bytes], name: str) -> Run:
    lines = _numbered_lines(file, name)
    _, first = next(lines, (0, b""))
    version = _format_of(first)
    if version is None:
        raise UsageError(f"{name} is not a run record; write one with pytest --rankwise-record")
    if version > FORMAT:
        raise UsageError(f"{name} has record format {version}; upgrade Rankwise to read it")
    try:
        run = Run(environment=msgspec.json.decode(first, type=_Start).environment)
    except msgspec.DecodeError as error:
        raise UsageError(f"{name}:1: damaged run record: {error}") from error
    for entry in _entries(lines, name):
        if isinstance(entry, _End):
            run.exit_status = entry.exit_status
        else:
            run.outcomes.append(entry)
    return run


def _format_of(line: bytes) -> int | None:
    try:
        fields = msgspec.json.decode(line, type=dict)
        return msgspec.convert(fields, _Format).format if "type" in fields else None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


def _numbered_lines(file: IO[bytes], name: str) -> Iterator[tuple[int, bytes]]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), b""), 1):
        if len(line) == MAX_LINE_BYTES:
            raise UsageError(f"{name}:{number}: the line is longer than {MAX_LINE_BYTES:,} bytes")
        if line.strip():
            yield number, line.removeprefix(codecs.BOM_UTF8)


def _entries(lines: Iterable[tuple[int, bytes]], name: str) -> Iterator[Outcome | _End]:
    decoder = msgspec.json.Decoder(Outcome | _End)
    for number, line in lines:
        try:
            yield decoder.decode(line)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            was_cut_off = not line.endswith(b"\n") and not isinstance(error, msgspec.ValidationError)
            if not was_cut_off:
                raise UsageError(f"{name}:{number}: damaged run record: {error}") from error
