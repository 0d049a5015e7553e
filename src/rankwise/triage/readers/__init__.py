"""Tells what kind of file it is given by its content, and reads it."""

import contextlib
import gzip
import io
import json
import sys
import zlib
from collections.abc import Iterator
from typing import IO, cast

from rankwise.records.record_file import parse_record
from rankwise.support.errors import UsageError
from rankwise.triage.readers.junit import read_junit
from rankwise.triage.readers.lines import bounded_lines
from rankwise.triage.readers.log import read_log
from rankwise.triage.readers.record import add_run
from rankwise.triage.results import Results

STANDARD_INPUT = "-"
_HEAD_BYTES = 1024
_XML_STARTS = ("<?xml", "<testsuite", "<!DOCTYPE", "<!--")


def read_results(path: str) -> Results:
    """A run record, JUnit XML or a log, plain or gzipped."""
    results = Results("standard input" if path == STANDARD_INPUT else path)
    try:
        with _open(path) as file:
            _read(file, results)
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(
            f"cannot read {results.source}: {getattr(error, 'strerror', '') or error}"
        ) from error
    if not (results.has_test_run or results.findings or any(results.failures)):
        raise UsageError(
            f"found no test results and no error in {results.source}; "
            "give a run record, JUnit XML, or a log of pytest, unittest or torchrun"
        )
    return results


@contextlib.contextmanager
def _open(path: str) -> Iterator[io.BufferedReader]:
    with open(
        sys.stdin.fileno() if path == STANDARD_INPUT else path, "rb", closefd=path != STANDARD_INPUT
    ) as file:
        if file.peek(2).startswith(b"\x1f\x8b"):
            with gzip.open(file) as unpacked:
                yield io.BufferedReader(cast(io.RawIOBase, unpacked))
        else:
            yield file


def _read(file: io.BufferedReader, results: Results) -> None:
    start = file.peek(_HEAD_BYTES)[:_HEAD_BYTES]
    encoding = json.detect_encoding(start.lstrip(b"\0"))  # A log that was rotated starts with padding.
    head = start.decode(encoding, errors="replace").lstrip()
    if head.startswith(_XML_STARTS):
        read_junit(file, results)
    elif head.startswith("{") and '"type":"run"' in head.replace(" ", ""):
        add_run(parse_record(file, results.source), results)
    else:
        text: IO[str] = io.TextIOWrapper(file, encoding=encoding, errors="replace")
        with text:
            read_log(bounded_lines(text), results)
