"""Tells what kind of file it is given by its content, and reads it."""

import contextlib
import gzip
import io
import json
import re
import shutil
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, cast

from rankwise.records.record_file import parse_record
from rankwise.support.errors import UsageError
from rankwise.triage.readers.junit import read_junit
from rankwise.triage.readers.lines import bounded_lines
from rankwise.triage.readers.logs.reading import read_log
from rankwise.triage.readers.record import add_run
from rankwise.triage.results import Results

STANDARD_INPUT = "-"
MAX_ZIP_MEMBERS = 10_000
_HEAD_BYTES = 1024
_GZIP_START = b"\x1f\x8b"
_ZIP_START = b"PK\x03\x04"
_XML_STARTS = ("<?xml", "<testsuite", "<!DOCTYPE", "<!--")
_PACKED = ("\x1f\ufffd\x08", _ZIP_START.decode())
_ASCII_TEXT = re.compile(rb"[ -~\r\n]{60}")
_JOB_LOG = re.compile(r"(?:\d+_)?([^/]+)\.txt")


def read_results(paths: Iterable[str]) -> list[Results]:
    """Run records, JUnit XML and logs: plain, gzipped, or in a zip file, of which each member is a file."""
    inputs = []
    for path in dict.fromkeys(paths):
        source = "standard input" if path == STANDARD_INPUT else path
        try:
            found = [results for results in _read_path(path, source) if _says_something(results)]
        except (OSError, EOFError, zlib.error, zipfile.BadZipFile, NotImplementedError) as error:
            raise UsageError(f"cannot read {source}: {getattr(error, 'strerror', '') or error}") from error
        if not found:
            raise UsageError(
                f"found no test results and no error in {source}; "
                "give a run record, JUnit XML, or a log of pytest, unittest or torchrun"
            )
        inputs += found
    return inputs


def _says_something(results: Results) -> bool:
    return results.has_test_run or bool(results.findings) or any(results.failures)


def _read_path(path: str, source: str) -> list[Results]:
    is_input = path == STANDARD_INPUT
    with open(sys.stdin.fileno() if is_input else path, "rb", closefd=not is_input) as file:
        if not file.peek(len(_ZIP_START)).startswith(_ZIP_START):
            return [_read_file(file, source)]
        with _seekable(file) as whole, zipfile.ZipFile(whole) as archive:
            return list(_read_archive(archive, source))


@contextlib.contextmanager
def _seekable(file: IO[bytes]) -> Iterator[IO[bytes]]:
    if file.seekable():
        yield file
        return
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(file, copy)
        yield copy


def _read_archive(archive: zipfile.ZipFile, source: str) -> Iterator[Results]:
    """GitHub's archives have each job's log twice: whole, and in a folder with a file for each step."""
    members = [member for member in archive.infolist() if not member.is_dir()]
    if len(members) > MAX_ZIP_MEMBERS:
        raise UsageError(f"{source} has more than the limit of {MAX_ZIP_MEMBERS:,} files")
    jobs = {found[1] for member in members if (found := _JOB_LOG.fullmatch(member.filename))}
    for member in members:
        folder, _, name = member.filename.rpartition("/")
        if (folder in jobs and re.fullmatch(r"\d+_.*\.txt", name)) or folder.startswith("__MACOSX"):
            continue
        if member.flag_bits & 1:
            raise UsageError(f"{source} is encrypted")
        with archive.open(member) as file:
            yield _read_file(io.BufferedReader(cast(io.RawIOBase, file)), f"{source}/{member.filename}")


def _read_file(file: io.BufferedReader, source: str) -> Results:
    results = Results(source)
    if file.peek(len(_GZIP_START)).startswith(_GZIP_START):
        with gzip.open(file) as unpacked:
            _read(io.BufferedReader(cast(io.RawIOBase, unpacked)), results)
    else:
        _read(file, results)
    return results


def _read(file: io.BufferedReader, results: Results) -> None:
    start = file.peek(_HEAD_BYTES)[:_HEAD_BYTES]
    encoding = json.detect_encoding(start.lstrip(b"\0"))  # A log that was rotated starts with padding.
    head = start.decode(encoding, errors="replace").lstrip()
    if head.startswith(_XML_STARTS):
        read_junit(file, results)
    elif head.startswith("{") and '"type":"run"' in head.replace(" ", ""):
        add_run(parse_record(file, results.source), results)
    else:
        with io.TextIOWrapper(file, encoding=encoding, errors="replace") as text:
            read_log(_readable(bounded_lines(text), encoding, results.source), results)


def _readable(lines: Iterable[str], encoding: str, source: str) -> Iterator[str]:
    """Files that were joined may have a part that is no text, or text of another kind."""
    is_wide = not encoding.startswith("utf-8")
    for number, line in enumerate(lines, 1):
        if line.startswith(_PACKED):
            raise UsageError(f"{source}:{number}: this is compressed data; give it as a file of its own")
        if is_wide and _ASCII_TEXT.search(line.encode(encoding, errors="replace")):
            raise UsageError(
                f"{source}:{number}: the file starts as {encoding} and goes on in another encoding"
            )
        yield line
