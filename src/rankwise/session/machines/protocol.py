"""What crosses the network between the leading machine and an agent. Typed data only, never a pickle."""

from typing import Any

import msgspec

from rankwise.launch.crew import News
from rankwise.launch.process.stacks import Stack
from rankwise.records.run import Outcome
from rankwise.session.job import Placement
from rankwise.session.messages import Order


class Hello(msgspec.Struct, tag=True):
    token: str
    machine: int
    name: str
    ranks: int
    """How many it offers; 0 leaves that to the leader."""
    version: str


class Refusal(msgspec.Struct, tag=True):
    """The sender cannot go on."""

    reason: str


class _ForSite(msgspec.Struct):
    site: int


class JobTerms(msgspec.Struct):
    """A job without code: each machine builds the task from its own command line and files."""

    task: Any
    device: str
    size: int
    backend: str | None
    init: bool
    sanitize: bool
    ignore: frozenset[str]
    reuse: bool
    is_script: bool


class Assign(_ForSite, tag=True):
    terms: JobTerms
    placement: Placement


class Tell(_ForSite, tag=True):
    rank: int
    order: Order


class Signal(_ForSite, tag=True):
    rank: int
    number: int


class AskStacks(_ForSite, tag=True):
    ranks: list[int]


class Close(_ForSite, tag=True):
    pass


class Goodbye(msgspec.Struct, tag=True):
    exit_status: int
    outcome: Outcome | None = None


class Relayed(_ForSite, tag=True):
    news: News


class Stacks(_ForSite, tag=True):
    stacks: dict[int, Stack]


Command = Assign | Tell | Signal | AskStacks | Close | Goodbye | Refusal
Report = Hello | Relayed | Stacks | Refusal

encode = msgspec.msgpack.encode
decode_command = msgspec.msgpack.Decoder(Command).decode
decode_report = msgspec.msgpack.Decoder(Report).decode
