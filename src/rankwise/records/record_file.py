"""The run record: JSON Lines, written as the run goes so that a kill loses at most one line."""

import codecs
import contextlib
import fcntl
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

import msgspec

from rankwise.records.finding import Finding
from rankwise.records.run import Environment, Outcome, Run
from rankwise.support.errors import UsageError
from rankwise.support.files import write_atomically

FORMAT = 1
MAX_LINE_BYTES = 256 * 2**20


class _Start(msgspec.Struct, tag="run"):
    format: int
    environment: Environment


class _End(msgspec.Struct, tag="end", omit_defaults=True):
    exit_status: int
    findings: tuple[Finding, ...] = ()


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
    """A full disk does not stop the tests. The record then has no end, and `close` says why."""

    def __init__(self, path: Path, environment: Environment) -> None:
        write_atomically(path, encode(_Start(FORMAT, environment)) + b"\n")
        self._path = path
        self._file = path.open("ab")
        self._error: OSError | None = None
        with contextlib.suppress(OSError):  # Not every file system has locks.
            fcntl.flock(self._file, fcntl.LOCK_SH | fcntl.LOCK_NB)

    def add(self, outcome: Outcome) -> None:
        self._write(outcome)

    def close(self, exit_status: int, findings: Sequence[Finding] = ()) -> None:
        self._write(_End(exit_status, tuple(findings)))
        try:
            self._file.close()
        except OSError as error:
            self._error = self._error or error
        if self._error is not None:
            raise UsageError(f"cannot write {self._path}: {self._error.strerror}")

    def _write(self, entry: Outcome | _End) -> None:
        if self._error is not None:
            return
        try:
            self._file.write(encode(entry) + b"\n")
            self._file.flush()
        except OSError as error:
            self._error = error


def is_being_written(path: Path) -> bool:
    with path.open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def write_record(path: Path, run: Run) -> None:
    end = [] if run.exit_status is None else [_End(run.exit_status, tuple(run.findings))]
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
            run.exit_status, run.findings = entry.exit_status, list(entry.findings)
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
