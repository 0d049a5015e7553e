"""What a rank tells the matcher about its communication. Ranks are always numbered as in the whole run.

Event logs store these by position, so add a field only at the end, and with a default.
"""

from typing import Literal

import msgspec

from rankwise.records.finding import Finding
from rankwise.support.frames import Line, Route

NO_RANK = -1
"""The `peer` of a call that has no root, and of a receive from any source."""

CommunicatorKind = Literal["", "group", "pair"]
ReplicaKind = Literal["parameters", "checkpoint", "dtensor", "gradient"]
SubjectKind = Literal["", "text", "key", "keys", "index", "module", "parameter"]


class TensorInfo(msgspec.Struct, frozen=True, array_like=True, gc=False):
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None
    """None for a row-major tensor, and for one that the backend copies element by element."""

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Origin(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Where a call came from."""

    lines: tuple[Line, ...] = ()
    """The user's line, then its callers."""
    api: str = ""
    """The function of torch.distributed that was called, such as `broadcast_object_list`."""
    subject: str = ""
    """What the program calls the data: a variable, a key in a dict, an FSDP module."""
    subject_kind: SubjectKind = ""
    thread: str = ""
    """Empty for the main thread and for the threads that torch runs on its behalf."""
    handling: str = ""
    """The exception that was in flight, for a call in an `except` or `finally` block."""
    keys: tuple[str, ...] = ()
    """For a subject of the kind `keys`: those of the values that are packed into the tensor, in order."""
    library_lines: tuple[Line, ...] = ()
    """Where the user's line led, for a call that a library made."""

    @property
    def route(self) -> Route | None:
        return Route(self.lines[0], self.library_lines) if self.lines else None


class _Event(msgspec.Struct, frozen=True, array_like=True, gc=False):
    pass


class CommEvent(_Event, frozen=True, tag=0):
    """One call, published before it runs."""

    id: int
    """Unique within its rank."""
    time: float
    group: str
    backend: str
    """Each backend of a group orders its calls by itself."""
    op: str
    inputs: tuple[TensorInfo, ...] = ()
    outputs: tuple[TensorInfo, ...] = ()
    """Where there is one tensor for each member and all are alike, `inputs` and `outputs` hold just one."""
    peer: int = NO_RANK
    """The root of a collective, or the other end of a send or receive."""
    tag: int = 0
    reduce_op: str = ""
    origin: Origin = Origin()
    ignored: tuple[str, ...] = ()
    after: tuple[int, ...] = ()
    """This rank's calls that must finish before this one starts, though the host does not wait for them."""
    members: tuple[int, ...] = ()
    """Only for `new_group`; empty for all ranks."""
    pickled: bool = False
    """It is one of the calls by which a function such as `all_gather_object` moves Python objects."""
    communicator: CommunicatorKind = ""
    """A send meets only a receive on the same one. Empty where the host itself communicates, as on gloo."""
    connects: bool = False
    """It makes its communicator, which blocks the host until all members have come."""
    batch: int | None = None
    """The id of the first call of its batch. In `after`, that id stands for the whole batch."""
    blocks_host: bool = False
    """The call returns only when it has finished: a blocking one on the host, or a barrier."""


class GroupUsed(_Event, frozen=True, tag=1):
    """Comes before a rank's first event about a group."""

    group: str
    label: str
    members: tuple[int, ...] = ()
    """In the group's own order; empty for all ranks."""


class GroupClosed(_Event, frozen=True, tag=2):
    groups: tuple[str, ...]


class Wait(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One thread, which goes on only when all of `calls` have finished."""

    calls: tuple[int, ...]
    line: Line | None = None
    connecting: bool = False
    """It is in a first call, which makes the communicator of these calls."""


class Stalled(_Event, frozen=True, tag=3):
    """No thread of the rank can go on until one of `waits` ends. With no waits: it is running again."""

    waits: tuple[Wait, ...]


class TimeLimited(_Event, frozen=True, tag=4):
    """The program gave this call a short time-out of its own, so it may expect it not to finish."""

    id: int


class CallFailed(_Event, frozen=True, tag=5):
    id: int
    rejected: bool
    """The backend refused to start it."""


class SourceKnown(_Event, frozen=True, tag=6):
    """A receive from any source has finished."""

    id: int
    source: int


class Replicas(_Event, frozen=True, tag=7):
    """Digests of values that should be equal on all members of a group."""

    group: str
    kind: ReplicaKind
    name: str
    step: int
    """The number of optimizer steps so far."""
    digests: dict[str, tuple[float, float]]
    routes: tuple[Route, ...] = ()
    last: bool = True
    """No more will be heard of these values."""
    labels: dict[str, str] = {}
    """What to call the keys of `digests` that are only numbers."""


class Withdrawn(_Event, frozen=True, tag=8):
    """This rank's events can no longer be matched: it has reported an error, or taken another number."""

    finding: Finding | None = None


Event = (
    CommEvent
    | GroupUsed
    | GroupClosed
    | Stalled
    | TimeLimited
    | CallFailed
    | SourceKnown
    | Replicas
    | Withdrawn
)

encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.Decoder(Event).decode
