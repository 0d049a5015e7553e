"""A published call, and how findings speak of it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from rankwise.records.comm import NO_RANK, CommEvent, TensorInfo
from rankwise.records.finding import Finding, Location, Severity, locate, name_ranks
from rankwise.records.ignoring import is_ignored
from rankwise.sanitize.collectives import TRANSFERS, Collective, collective_named

_MOST_VARIANTS = 4
_MOST_TENSORS = 3


@dataclass(slots=True, eq=False)
class Group:
    label: str
    members: Sequence[int]
    present: Sequence[int]
    """The members whose calls will be heard. A dry run leaves ranks out."""


@dataclass(slots=True, eq=False)
class Posted:
    rank: int
    event: CommEvent
    group: Group
    matched_at: float | None = None
    """When the last rank that it needs made its call."""
    failed: bool = False
    rejected: bool = False
    handled: bool = False
    """It failed, and the program carried on."""
    time_limited: bool = False

    @property
    def name(self) -> str:
        """The call as the user knows it."""
        return self.event.origin.api or self.event.op

    @property
    def is_transfer(self) -> bool:
        return self.event.op in TRANSFERS

    @property
    def collective(self) -> Collective:
        return collective_named(self.event.op)

    @property
    def channel(self) -> tuple[str, str]:
        """Its group and backend."""
        return self.event.group, self.event.backend

    def phrase(self) -> str:
        """Such as `recv from rank 1 with tag 3` or `all_reduce on group 2 (ranks 0, 1)`."""
        event = self.event
        if event.op == "new_group":
            return f"{self.name} for {name_ranks(self.group.members)}"
        if not self.is_transfer:
            return f"{self.name} on {self.group.label}"
        peer = "any rank" if event.peer == NO_RANK else f"rank {event.peer}"
        tag = f" with tag {event.tag}" if event.tag else ""
        return f"{event.op} {'to' if event.op == 'send' else 'from'} {peer}{tag} on {self.group.label}"


@dataclass(frozen=True, slots=True)
class Fault:
    finding: Finding
    calls: Sequence[Posted]

    @property
    def ignored(self) -> bool:
        return any(is_ignored(self.finding, call.event.ignored) for call in self.calls)


def tensors_of(call: Posted) -> str:
    return list_tensors(call.event.inputs or call.event.outputs)


def list_tensors(tensors: Sequence[TensorInfo]) -> str:
    more = len(tensors) - _MOST_TENSORS
    return ", ".join(map(str, tensors[:_MOST_TENSORS])) + (f" and {more} more" if more > 0 else "")


def contrast(calls: Iterable[Posted], say: Callable[[Posted], str]) -> str:
    """`ranks 0, 2: this; rank 1: that`, so that ranks that did the same are named together."""
    ranks: dict[str, list[int]] = {}
    for call in sorted(calls, key=lambda call: call.rank):
        ranks.setdefault(say(call), []).append(call.rank)
    parts = [f"{what} on {name_ranks(who)}" for what, who in ranks.items()]
    more = len(parts) - _MOST_VARIANTS
    return ", ".join(parts[:_MOST_VARIANTS]) + (f" and {more} more" if more > 0 else "")


def fault(
    code: str,
    message: str,
    hint: str,
    calls: Iterable[Posted],
    note: Callable[[Posted], str] = tensors_of,
    *,
    severity: Severity = "error",
    also: Iterable[Location] = (),
    other_ranks: Iterable[int] = (),
) -> Fault:
    ordered = sorted(calls, key=lambda call: (call.rank, call.event.id))
    locations = [at for call in ordered for at in _locate(call, note(call))]
    finding = Finding(
        code=code,
        severity=severity,
        message=message,
        hint=hint,
        ranks=tuple(sorted({*(call.rank for call in ordered), *other_ranks})),
        locations=tuple(dict.fromkeys([*locations, *_callers(ordered), *also])),
        details=_errors_in_flight(ordered),
    )
    return Fault(finding, ordered)


def _locate(call: Posted, note: str) -> tuple[Location, ...]:
    origin = call.event.origin
    if origin.subject_kind in ("key", "index", "module"):
        note = f"{note} for {origin.subject}"
    if origin.thread:
        note = f"{note} in thread {origin.thread}"
    return locate(origin.route, call.rank, note.strip())


def _callers(calls: Sequence[Posted]) -> list[Location]:
    """The lines that led to the calls, less those that only say how the program started."""
    shared = set.intersection(*(set(call.event.origin.lines[2:]) for call in calls))
    return [
        at
        for call in calls
        for line in call.event.origin.lines[1:]
        if line not in shared
        for at in locate(line, call.rank, "(caller)")
    ]


def _errors_in_flight(calls: Sequence[Posted]) -> str:
    """A call in a `finally` block is often only the echo of the error that led there."""
    ranks: dict[str, list[int]] = {}
    for call in calls:
        if call.event.origin.handling:
            ranks.setdefault(call.event.origin.handling, []).append(call.rank)
    return "\n".join(
        f"{name_ranks(who)} made the call while handling {error}" for error, who in ranks.items()
    )
