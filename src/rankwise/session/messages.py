"""What a rank tells its supervisor. Plain data, so that it can also cross a network."""

import enum
from typing import Any

import msgspec

from rankwise.records.checked import Checked
from rankwise.records.finding import Finding, Location
from rankwise.records.run import Attachment


class Order(enum.IntEnum):
    """What the supervisor tells a rank, besides an assignment."""

    EXIT = enum.auto()
    TAKE_TERMINAL = enum.auto()


class Started(msgspec.Struct, tag=True):
    """The group is made, and the user's code is about to run."""


class Failure(msgspec.Struct, tag=True, frozen=True, kw_only=True):
    message: str
    location: Location | None = None
    traceback: str = ""
    lost_peer: bool = False
    """The error only says that another rank has gone."""
    explanation: Finding | None = None


class Skip(msgspec.Struct, tag=True, frozen=True):
    reason: str
    is_expected_failure: bool = False


class Reported(msgspec.Struct, tag=True):
    finding: Finding


class Attached(msgspec.Struct, tag=True):
    attachment: Attachment


class OfChildren(msgspec.Struct, tag=True):
    """Not from the rank but from its site, about the processes that the ranks started."""

    findings: list[Finding]
    casualties: list[Finding]
    checked: Checked


class Data(msgspec.Struct, tag=True):
    """From the task, for whoever made it."""

    topic: str
    value: Any


class Debugging(msgspec.Struct, tag=True):
    wants_terminal: bool


class Returned(msgspec.Struct, tag=True):
    """The user's code has ended, and the rank now waits for what is still queued on its device."""


class Finished(msgspec.Struct, tag=True):
    reusable: bool


Message = Started | Failure | Skip | Reported | Attached | OfChildren | Data | Debugging | Returned | Finished

decode = msgspec.json.Decoder(Message).decode
