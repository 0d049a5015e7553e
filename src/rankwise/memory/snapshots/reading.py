"""Reads snapshot files, which come from outside: no class is ever loaded, and sizes are bounded."""

import contextlib
import gzip
import io
import json
import os
import pickle
import re
import resource
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, NoReturn

from rankwise.memory.analysis.origin import Stack
from rankwise.memory.analysis.replay import DeviceHistory, replay_snapshot, without_garbage_collection
from rankwise.support.errors import UsageError
from rankwise.support.units import format_size

MAX_FILE_BYTES = 2 * 2**30
MAX_ENTRIES = 20_000_000
"""Events, or blocks."""

_MAX_STACK_BYTES = 2**20
_BYTES_PER_FILE_BYTE = 64
_HOW = "write one with torch.cuda.memory._dump_snapshot()"
_FRAME = re.compile(r"((?:[A-Za-z]:)?[^:]*):(\d{1,9}):(.+)")
_VIEWER_SIZE = re.compile(r"Size:[^(]{0,40}\((\d{1,18}) bytes\)", re.IGNORECASE)


class PastedStack(NamedTuple):
    """One allocation, as torch's viewer prints it."""

    stack: Stack
    size: int | None


def read_snapshot(path: Path, max_bytes: int = MAX_FILE_BYTES) -> dict[int, DeviceHistory] | PastedStack:
    data = _read(path, max_bytes)
    if pasted := _pasted_stack(data):
        return pasted
    with without_garbage_collection():
        snapshot = _unpickle(data, path)
        del data
        if isinstance(snapshot, list) and snapshot and isinstance(snapshot[0], dict):
            snapshot = {"segments": snapshot}  # From torch.cuda.memory_snapshot().
        if not isinstance(snapshot, dict) or not isinstance(snapshot.get("segments"), list):
            raise UsageError(f"{path} is a pickle, but not a memory snapshot; {_HOW}")
        try:
            events = sum(len(trace or ()) for trace in snapshot.get("device_traces") or ())
            if max(events, sum(len(segment["blocks"]) for segment in snapshot["segments"])) > MAX_ENTRIES:
                raise UsageError(f"{path} has more than the limit of {MAX_ENTRIES:,} events or blocks")
            return replay_snapshot(snapshot)
        except UsageError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
            problem = f"no {error}" if isinstance(error, KeyError) else str(error)
            raise UsageError(f"{path} is not a well-formed memory snapshot: {problem[:100]}") from error


def _read(path: Path, max_bytes: int) -> bytes:
    too_large = UsageError(f"{path} is larger than the limit of {format_size(max_bytes)}; see --max-size")
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size > max_bytes:
                raise too_large
            source = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            data = io.BytesIO()
            while chunk := source.read(2**24):
                data.write(chunk)
                if data.tell() > max_bytes:
                    raise too_large
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UsageError(f"{path} is a truncated or damaged gzip file") from error
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    return data.getvalue()


def _pasted_stack(data: bytes) -> PastedStack | None:
    if len(data) > _MAX_STACK_BYTES or data.startswith(pickle.PROTO):
        return None
    text = data.decode(json.detect_encoding(data), errors="replace").replace("\xa0", " ")
    matches = filter(None, (_FRAME.fullmatch(line.strip()) for line in text.splitlines()))
    stack = tuple((match[1], int(match[2]), match[3]) for match in matches if " Addr" not in match[1])
    size = _VIEWER_SIZE.search(text)
    if not stack or not (size or any(name.startswith(("c10::", "at::")) for _, _, name in stack)):
        return None
    return PastedStack(stack, int(size[1]) if size else None)


class _NamesAClassError(Exception):
    pass


class _PlainDataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise _NamesAClassError(f"{module}.{name}")


def _unpickle(data: bytes, path: Path) -> object:
    if not data:
        raise UsageError(f"{path} is empty")
    if data.startswith(b"version https://git-lfs"):
        raise UsageError(f"{path} is a Git LFS pointer, not the snapshot; run git lfs pull")
    if data.startswith(b"PK"):
        raise UsageError(f"{path} is a zip file, such as torch.save writes, not a memory snapshot; {_HOW}")
    is_pickle = data.startswith((pickle.PROTO, b"(dp", b"(lp", b"}q", b"]q"))
    try:
        with _address_space_limit(2**28 + _BYTES_PER_FILE_BYTE * len(data)):
            return _PlainDataUnpickler(io.BytesIO(data)).load()
    except _NamesAClassError as error:
        if is_pickle or re.match(rb"c[\w.]+\n[\w.]+\n", data):
            raise UsageError(
                f"{path} names the class or function {str(error)[:100]}; a snapshot holds only plain data, "
                "so it was not loaded"
            ) from None
    except Exception as error:  # A damaged pickle can raise nearly anything.
        if is_pickle:
            raise UsageError(f"{path} is a truncated or damaged pickle") from error
    raise UsageError(f"{path} is not a memory snapshot; {_HOW}")


@contextlib.contextmanager
def _address_space_limit(extra_bytes: int) -> Iterator[None]:
    """One damaged length field can make the unpickler fill tens of gigabytes."""
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    with contextlib.suppress(OSError, ValueError):
        limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + extra_bytes
        if soft == resource.RLIM_INFINITY or limit < soft:
            resource.setrlimit(resource.RLIMIT_AS, (limit, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))
