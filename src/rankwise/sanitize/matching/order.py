"""Finds calls that fit each other but carry different things, from what the program calls their data."""

import re
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from rankwise.records.comm import Origin
from rankwise.sanitize.matching.calls import Fault, Posted, contrast, fault
from rankwise.sanitize.matching.fit import thread_race

_MOST_PAIRS = 512
_MOST_RUNS = 64
_MOST_NAMES = 4096
_DIGITS = re.compile(r"\d+")
_CAN_COME_OF_ORDER = ("shape-mismatch", "dtype-mismatch")
_NAMED_BY_DATA = ("key", "parameter", "module")
_BY_NAMES_HINT = (
    "this goes by the names of the variables alone. If they mean the same on each rank, reorder the calls."
)
_HINT = "calls are paired by their order alone. Make them in one order on every rank, such as sorted(keys)."


@dataclass(slots=True)
class _Run:
    """Pairs of calls by two ranks whose subjects differed."""

    pairs: list[tuple[Posted, Posted]] = field(default_factory=list)
    balance: Counter[tuple[str, str]] = field(default_factory=Counter)


class OrderCheck:
    """Different names prove nothing. The same keys in another order do.

    The names of variables only suggest it: `mine` may rightly meet `theirs`. That is never an error.
    """

    def __init__(self) -> None:
        self._runs: dict[Hashable, _Run] = {}
        self._sent: set[tuple[int, str]] = set()
        self._swapped_transfers: Sequence[tuple[Posted, Posted]] = ()
        self._suspicion: Fault | None = None
        self._agreed: set[Hashable] = set()

    def collective(self, calls: Sequence[Posted]) -> Fault | None:
        """For calls that fit each other."""
        if len(self._agreed) < _MOST_NAMES and calls[0].event.inputs == calls[-1].event.inputs:
            self._agreed.add(_likeness(calls[0]))
        subject = _subject(calls[0])
        if all(_subject(call) == subject for call in calls):
            return None
        one, *rest = sorted(calls, key=lambda call: call.rank)
        other = next(call for call in rest if _subject(call) != _subject(one))
        if _packed_in_another_order(one, other):
            return _packing_fault(calls)
        if self._suspicion is None:
            self._suspect(_unlike_fault(one, other, calls))
        pairs = self._swapped((one.group, one.event.backend, one.event.peer), one, other)
        found = _order_fault(pairs) if pairs else None
        if found is None or found.finding.severity == "error":
            return found
        if self._suspicion is None:
            self._suspect(found)
        return None

    def reconsider(self, mismatch: Fault | None) -> Fault | None:
        """Calls that do not fit may each be right, and only out of order. Padding would hide that."""
        if mismatch is None or mismatch.finding.code not in _CAN_COME_OF_ORDER:
            return mismatch
        origins = [call.event.origin for call in mismatch.calls]
        likenesses = {_likeness(call) for call in mismatch.calls}
        if all(origin.subject_kind in _NAMED_BY_DATA for origin in origins) and _names_differ(origins):
            evidence = f"the calls are for different things ({contrast(mismatch.calls, _subject_text)})"
        elif len(likenesses) > 1 and likenesses <= self._agreed:
            evidence = "earlier, all ranks made each of these calls together"
        else:
            return mismatch
        hint = (
            f"{evidence}, so the ranks seem to make the same calls in different orders. Give every rank "
            "one order, also for backward passes and the checkpointed blocks that they recompute."
        )
        return Fault(replace(mismatch.finding, hint=hint), mismatch.calls)

    def transfer(self, send: Posted, receive: Posted) -> None:
        if len(self._sent) < _MOST_NAMES:
            self._sent.add((send.rank, send.event.origin.subject))
        if _subject(send) != _subject(receive) and not self._swapped_transfers:
            self._swapped_transfers = self._swapped((send.group, "transfer", send.event.tag), send, receive)

    def at_end(self) -> Fault | None:
        """What is worth saying only if nothing plainer went wrong."""
        pairs = self._swapped_transfers
        # Ranks that trade buffers, as in a halo exchange, rightly send `left` into `right`.
        if pairs and not any((call.rank, call.event.origin.subject) in self._sent for _, call in pairs):
            return _order_fault(pairs)
        return self._suspicion

    def _suspect(self, found: Fault | None) -> None:
        if found is not None and not found.ignored:
            self._suspicion = found

    def _swapped(self, stream: Hashable, one: Posted, other: Posted) -> Sequence[tuple[Posted, Posted]]:
        key = (stream, one.rank, other.rank)
        if key not in self._runs and len(self._runs) >= _MOST_RUNS:
            del self._runs[next(iter(self._runs))]
        run = self._runs.setdefault(key, _Run())
        run.pairs.append((one, other))
        for call, step in ((one, 1), (other, -1)):
            run.balance[_subject(call)] += step
            if not run.balance[_subject(call)]:
                del run.balance[_subject(call)]
        if run.balance and len(run.pairs) < _MOST_PAIRS:
            return ()
        del self._runs[key]
        return run.pairs if not run.balance and _is_reordering(run.pairs) else ()


def _subject(call: Posted) -> tuple[str, str]:
    origin = call.event.origin
    return origin.subject, origin.thread


def _subject_text(call: Posted) -> str:
    return call.event.origin.subject


def _names_differ(origins: Sequence[Origin]) -> bool:
    """Keys such as `shard0` and `shard1` name one thing on two ranks."""
    return len({_DIGITS.sub("", origin.subject) for origin in origins}) > 1


def _likeness(call: Posted) -> Hashable:
    return call.event.group, call.event.op, call.event.origin.lines[:1], call.event.inputs


def _packed_in_another_order(one: Posted, other: Posted) -> bool:
    ours, theirs = one.event.origin, other.event.origin
    return ours.keys != theirs.keys and sorted(ours.keys) == sorted(theirs.keys)


def _packing_fault(calls: Sequence[Posted]) -> Fault:
    message = f"the ranks pack the same keys into one {calls[0].name} in different orders"
    hint = "pack the values in one order on every rank, such as sorted(keys)."
    return fault("order-mismatch", message, hint, calls, _subject_text)


def _is_reordering(pairs: Sequence[tuple[Posted, Posted]]) -> bool:
    """False for ranks that take turns at two branches, such as one with data and one with zeros."""
    if _threads_differ(pairs):
        return True
    origins = [call.event.origin for pair in pairs for call in pair]
    if not all(origin.subject for origin in origins):
        return False
    if all(origin.subject_kind != "text" for origin in origins):
        return True
    ours, theirs = ({call.event.origin.lines for call in side} for side in zip(*pairs, strict=True))
    return ours.isdisjoint(theirs)


def _threads_differ(pairs: Sequence[tuple[Posted, Posted]]) -> bool:
    return any(
        one.event.origin.thread != other.event.origin.thread and not one.is_transfer for one, other in pairs
    )


def _order_fault(pairs: Sequence[tuple[Posted, Posted]]) -> Fault:
    calls = [*pairs[0], *pairs[-1]]
    if _threads_differ(pairs):
        return thread_race(calls)
    one, other = pairs[0]
    what = "send and receive" if one.is_transfer else f"call {one.name} for"
    message = (
        f"ranks {one.rank} and {other.rank} {what} the same things in different orders, "
        f"so {one.event.origin.subject} meets {other.event.origin.subject}"
    )

    def note(call: Posted) -> str:
        return "first" if call in pairs[0] else "later"

    if any(call.event.origin.subject_kind == "text" for pair in pairs for call in pair):
        return fault("order-mismatch", message, _BY_NAMES_HINT, calls, note, severity="warning")
    return fault("order-mismatch", message, _HINT, calls, note)


def _unlike_fault(one: Posted, other: Posted, calls: Sequence[Posted]) -> Fault | None:
    """Two FSDP modules that meet are always wrong. Two keys or parameters that are summed very likely are."""
    ours, theirs = one.event.origin, other.event.origin
    kinds = {ours.subject_kind, theirs.subject_kind}
    if kinds == {"module"} and ours.subject != theirs.subject:
        hint = "every rank must run the same sharded modules in the same order, if need be on a dummy input."
    elif kinds == {"parameter"} and ours.subject != theirs.subject:
        hint = "every rank must reduce the same parameters. Use zeros for a gradient that is None."
    elif kinds == {"key"} and one.event.reduce_op and _names_differ([ours, theirs]):
        hint = "calls are paired by their order alone. Give every rank the same keys."
    else:
        return None
    message = f"one {one.name} combines different things: {contrast(calls, _subject_text)}"
    return fault("order-mismatch", message, hint, calls, severity="error" if "module" in kinds else "warning")
