"""The event log: all that a watched process tells, as frames. It is read live from a pipe, or from a file.

A frame that starts with `ENTRY` holds one of the types below. Any other first byte is a checker's number,
and the rest is that checker's event. Stored logs must stay readable, so add fields only with defaults.
"""

import msgspec

from rankwise.launch.process.stacks import Stack
from rankwise.records.checked import Checked
from rankwise.records.finding import Finding
from rankwise.records.record_file import encode as as_json
from rankwise.records.run import Attachment
from rankwise.session.messages import Failure

FORMAT = 1
ENTRY = 255


class Hello(msgspec.Struct, tag="hello", kw_only=True):
    """Always the first frame."""

    format: int = FORMAT
    pid: int
    ancestors: tuple[int, ...] = ()
    machine: str
    program: str
    rank: int
    size: int = 1
    """These two are what the launcher's variables say, and hold until the process joins a world."""


class Joined(msgspec.Struct, tag="joined"):
    """The process is making a default group. It has left any earlier world in good order."""

    world: str
    """The same for all members, on every machine."""
    rank: int
    size: int


class Found(msgspec.Struct, tag="found"):
    finding: Finding


class Kept(msgspec.Struct, tag="kept"):
    attachment: Attachment


class Supervised(msgspec.Struct, tag="supervised"):
    """The process has checked and judged ranks of its own, as pytest does."""

    checked: Checked


class Failed(msgspec.Struct, tag="failed"):
    failure: Failure


class Left(msgspec.Struct, tag="left"):
    """The program has ended. A process that is killed never says so."""

    status: int = 0
    """Not 0 if it ends itself abruptly, as by `os._exit`. Negative for a signal."""


class Ended(msgspec.Struct, tag="ended"):
    """Not from the process but from its overseer: the log has ended, and this is the last stack dump."""

    stack: Stack
    fatal_signal: int | None = None


Entry = Hello | Joined | Found | Kept | Supervised | Failed | Left | Ended

_decode = msgspec.json.Decoder(Entry).decode


def encode(entry: Entry) -> bytes:
    return bytes([ENTRY]) + as_json(entry)


def decode(frame: bytes) -> Entry:
    entry: Entry = _decode(frame[1:])
    return entry
