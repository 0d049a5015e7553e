"""What a leg tells the pytest that started it, one line of JSON each."""

import json
from typing import Any

import msgspec

from rankwise.plugin.rank.protocol import WarningFields


class Collected(msgspec.Struct, tag=True):
    tests: list[str]


class Began(msgspec.Struct, tag=True):
    test: str
    location: tuple[str, int | None, str]


class Reported(msgspec.Struct, tag=True):
    report: dict[str, Any]


class Ended(msgspec.Struct, tag=True):
    test: str
    location: tuple[str, int | None, str]


class Warned(msgspec.Struct, tag=True):
    test: str
    warning: WarningFields


class Stopped(msgspec.Struct, tag=True):
    """The leg failed for another reason than a test's."""

    reason: str


class Finished(msgspec.Struct, tag=True):
    """Without it, a status of 0 may be that of an `os._exit` in the user's code."""


Message = Collected | Began | Reported | Ended | Warned | Stopped | Finished


# Through `json`, which unlike msgspec takes the lone surrogates that a test's output may hold.
def encode(message: Message) -> bytes:
    fields = {"type": type(message).__name__, **msgspec.structs.asdict(message)}
    return f"{json.dumps(fields, default=str)}\n".encode()


def decode(line: bytes) -> Message:
    message: Message = msgspec.convert(json.loads(line), Message)
    return message
