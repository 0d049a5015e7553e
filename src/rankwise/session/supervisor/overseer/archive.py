"""Stores event logs as files of a bounded size, one for each rank of each world.

A file is a series of frames: a `Preface`, then the log's own. It is written as the events come, so it is
whole up to the last look when the job is killed. The oldest half goes when it reaches its limit.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from rankwise.devices.device import Device
from rankwise.instruments.catalogue import is_communication
from rankwise.instruments.scope import Scope
from rankwise.launch.wire import FrameSplitter, framed
from rankwise.sanitize.matching.trimming import Dropped
from rankwise.session import event_log
from rankwise.support.errors import UsageError
from rankwise.support.files import write_atomically

SUFFIX = ".events"
MAX_BYTES = 4 * 2**20

_MAGIC = b"rankwise events\n"
_READ_BYTES = 2**16


class _Version(msgspec.Struct):
    format: int


class Preface(msgspec.Struct, kw_only=True):
    format: int = event_log.FORMAT
    device: Device
    ignored: frozenset[str] = frozenset()
    packages: frozenset[str] = frozenset()
    hello: event_log.Hello
    joined: event_log.Joined | None = None
    dropped: Dropped = msgspec.field(default_factory=Dropped)


class Archive:
    """One process's files. A process that joins no world gets one only if it has something to tell."""

    def __init__(self, folder: Path, scope: Scope, hello: event_log.Hello, limit: int = MAX_BYTES) -> None:
        self._folder = folder
        self._limit = limit
        self._preface = Preface(
            device=scope.device, ignored=scope.ignored, packages=scope.packages, hello=hello
        )
        self._frames: list[bytes] = []
        self._bytes = 0
        self._written = 0
        """How many of the frames are in the file."""
        self._has_file = False
        self._is_worth_a_file = False

    def add(self, frames: Sequence[bytes]) -> None:
        for frame in frames:
            if frame[0] == event_log.ENTRY:
                self._add_entry(frame)
            # A rank that hangs says so again every second, which would push out how it came to hang.
            elif not self._frames or frame != self._frames[-1]:
                self._append(frame)
        self._write()

    def _add_entry(self, frame: bytes) -> None:
        entry = event_log.decode(frame)
        if isinstance(entry, event_log.Joined):
            self._join(entry)
        elif not isinstance(entry, event_log.Hello | event_log.Kept | event_log.Supervised):
            self._append(frame)
            self._is_worth_a_file |= isinstance(entry, event_log.Found | event_log.Failed)

    def _join(self, joined: event_log.Joined) -> None:
        if self._preface.joined is not None or self._has_file:
            self._append(event_log.encode(event_log.Left()))
            self._write()
            self._frames, self._bytes = [], 0
        self._preface = msgspec.structs.replace(self._preface, joined=joined, dropped=Dropped())
        self._has_file, self._is_worth_a_file = False, True

    def _append(self, frame: bytes) -> None:
        self._frames.append(frame)
        self._bytes += len(framed(frame))

    def _write(self) -> None:
        if self._bytes > self._limit:
            self._drop_oldest()
            self._has_file = False
        if not self._is_worth_a_file:
            return
        if self._has_file:
            if self._written < len(self._frames):
                with self._path().open("ab") as file:
                    file.write(b"".join(map(framed, self._frames[self._written :])))
        else:
            frames = [msgspec.json.encode(self._preface), *self._frames]
            write_atomically(self._path(), _MAGIC + b"".join(map(framed, frames)))
        self._has_file, self._written = True, len(self._frames)

    def _drop_oldest(self) -> None:
        """Findings and failures are never dropped."""
        rank = self._preface.joined.rank if self._preface.joined else 0
        frames, excess = self._frames, self._bytes - self._limit // 2
        self._frames, self._bytes = [], 0
        for frame in frames:
            is_needed = excess <= 0 or not is_communication(frame)
            if is_needed or self._preface.dropped.drop(rank, [frame[1:]]):
                self._append(frame)
            else:
                excess -= len(framed(frame))

    def _path(self) -> Path:
        hello, joined = self._preface.hello, self._preface.joined
        if joined is None:
            return self._folder / f"process-{hello.machine}-{hello.pid}{SUFFIX}"
        return self._folder / f"world-{joined.world[:12]}-rank-{joined.rank}{SUFFIX}"


class StoredLog:
    def __init__(self, path: Path) -> None:
        self.path = path
        first = next(self._batches(), [b""])[0]
        try:
            version = msgspec.json.decode(first, type=_Version).format
            if version > event_log.FORMAT:
                raise UsageError(f"{path} has event log format {version}; upgrade Rankwise to read it")
            self.preface = msgspec.json.decode(first, type=Preface)
        except msgspec.DecodeError as error:
            raise UsageError(f"{path}: damaged event log: {error}") from error

    def batches(self) -> Iterator[list[bytes]]:
        """The log's frames, a few at a time. A last one that was cut off by a kill is left out."""
        batches = self._batches()
        yield next(batches)[1:]
        yield from batches

    def _batches(self) -> Iterator[list[bytes]]:
        """The file is not kept open, since there may be more ranks than descriptors."""
        splitter, position = FrameSplitter(), len(_MAGIC)
        if self._read(0, position) != _MAGIC:
            raise UsageError(f"{self.path} is not an event log; write those with rankwise exec --events")
        while data := self._read(position, _READ_BYTES):
            position += len(data)
            frames = splitter.feed(data)
            if b"" in frames or splitter.pending > MAX_BYTES:
                raise UsageError(f"{self.path}: damaged event log, before byte {position}")
            if frames:
                yield frames

    def _read(self, position: int, count: int) -> bytes:
        try:
            with self.path.open("rb") as file:
                file.seek(position)
                return file.read(count)
        except OSError as error:
            raise UsageError(f"cannot read {self.path}: {error.strerror}") from error
