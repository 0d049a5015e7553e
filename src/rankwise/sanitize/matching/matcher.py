"""The sanitizer's watcher: takes the events of all ranks and says when there is something to report."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

from rankwise.records import comm
from rankwise.records.checked import Checked
from rankwise.records.finding import Finding, has_error
from rankwise.records.run import Attachment
from rankwise.sanitize.matching import hangs
from rankwise.sanitize.matching.calls import Fault, Posted
from rankwise.sanitize.matching.meetings import Need
from rankwise.sanitize.matching.open_calls import OpenCalls
from rankwise.sanitize.matching.replicas import ReplicaCheck
from rankwise.sanitize.matching.timeline import History
from rankwise.sanitize.matching.waits import Blocked, WaitGraph

SETTLE_SECONDS = 0.3
"""How long a fault must stand before it is reported: time for late ranks to be named in it, and for a rank
to say that it failed, or that it expected this."""

_LOOK_EVERY_SECONDS = 0.1
_SWALLOWED_SECONDS = 1.0


class Matcher:
    """Implements `Watcher`. It reports one error at most, since all that follows is an echo of the first."""

    def __init__(self, size: int, present: frozenset[int] | None = None) -> None:
        """With `present`, a call needs only those of its partners."""
        self._size = size
        self._open_calls = OpenCalls(size, present)
        self._replicas = ReplicaCheck()
        self._history = History(size)
        self._stalls: dict[int, Sequence[comm.Wait]] = {}
        self._just_failed: dict[int, Posted] = {}
        self._refusals: dict[tuple[str, str], Counter[int]] = {}
        self._closed: dict[str, set[int]] = {}
        self._finished: set[int] = set()
        self._failed: set[int] = set()
        self._withdrawn: dict[int, Finding | None] = {}
        self._since: dict[Hashable, float] = {}
        self._next_look = float("-inf")
        self._reported: Fault | None = None
        self._concluded = False
        self._calls = 0
        self._have_met: set[int] = set()

    def receive(self, rank: int, events: Sequence[bytes]) -> None:
        if None in self._withdrawn.values():
            return
        for event in map(comm.decode, events):
            self.take(rank, event)

    def take(self, rank: int, event: comm.Event) -> None:
        if type(event) is not comm.CommEvent:
            self._take_news(rank, event)
            return
        self._count(rank, event)
        self._stalls.pop(rank, None)
        # Cleaning up in a `finally` block is not carrying on.
        if self._just_failed and not event.origin.handling:
            self._carries_on(rank)
        self._history.recent[rank].append(self._open_calls.post(rank, event))

    def take_arrival(self, rank: int, event: comm.CommEvent) -> None:
        """For a call that is left out, but that helps to make its group's communicator."""
        self._open_calls.connections.post(Posted(rank, event, self._open_calls.groups[event.group]))

    def is_blocked(self, rank: int, wait: comm.Wait) -> bool:
        """Whether one of the calls still lacks a partner, or is queued behind one that does."""
        calls = self._open_calls
        if wait.connecting:
            return any(calls.connections.find(rank, call_id) for call_id in wait.calls)
        return any(calls.find(rank, call_id) or calls.queues.find(rank, call_id) for call_id in wait.calls)

    def rank_ended(self, rank: int, *, cleanly: bool) -> None:
        self._stalls.pop(rank, None)
        self._next_look = float("-inf")
        if cleanly and rank not in self._withdrawn:
            self._carries_on(rank)
            self._finished.add(rank)
        else:
            self._finished.discard(rank)
            self._failed.add(rank)

    def poll(self, now: float) -> Sequence[Finding]:
        over = len(self._finished) + len(self._failed) == self._size
        if self._concluded or (now < self._next_look and not over):
            return ()
        self._next_look = now + _LOOK_EVERY_SECONDS
        if self._withdrawn:
            return self._swallowed_error(now)
        self._reported = self._settled_fault(now, over)
        if self._reported is None and not over:
            return ()
        self._concluded = True
        if self._reported is None and (late := self._open_calls.order.at_end()) and not self._excused(late):
            self._reported = late
        findings = [self._reported.finding] if self._reported else []
        return findings if has_error(findings) else [*findings, *self._replicas.findings()]

    def stranded(self) -> frozenset[int]:
        if not self._failed or not self._stalls:
            return frozenset()
        return frozenset(WaitGraph(self._open_calls, self._stalls).doomed(self._failed | self._finished))

    def leaked(self) -> bool:
        return bool(self._withdrawn) or self._open_calls.leaked()

    def attachments(self) -> Sequence[Attachment]:
        timeline = self._history.timeline(self._open_calls, self._reported.calls if self._reported else ())
        return [timeline] if timeline.calls else []

    def checked(self) -> Checked:
        if None in self._withdrawn.values():
            return Checked(not_checked=("matching (the ranks took other numbers than they were given)",))
        return Checked(calls=self._calls, have_met=bool(self._have_met))

    def _count(self, rank: int, event: comm.CommEvent) -> None:
        """A rank's first group is how it meets the others, and not yet communication."""
        if event.op == "new_group" and rank not in self._have_met:
            self._have_met.add(rank)
        else:
            self._calls += 1

    def _take_news(self, rank: int, event: comm.Event) -> None:
        match event:
            case comm.GroupUsed():
                self._open_calls.declare(event)
            case comm.GroupClosed():
                for group in event.groups:
                    self._closed.setdefault(group, set()).add(rank)
            case comm.Stalled(waits=()):
                self._stalls.pop(rank, None)
            case comm.Stalled():
                self._stalls[rank] = event.waits
            case comm.SourceKnown():
                self._open_calls.resolve(rank, event.id, event.source)
            case comm.Replicas():
                self._replicas.add(rank, event, self._open_calls.groups[event.group])
            case comm.Withdrawn():
                self._withdrawn.setdefault(rank, event.finding)
            case comm.TimeLimited() | comm.CallFailed():
                self._mark(rank, event)

    def _mark(self, rank: int, event: comm.TimeLimited | comm.CallFailed) -> None:
        recent = (call for call in self._history.recent[rank] if call.event.id == event.id)
        call = self._open_calls.find(rank, event.id) or next(recent, None)
        if call is None:
            return
        if isinstance(event, comm.TimeLimited):
            call.time_limited = True
        else:
            call.failed, call.rejected = True, event.rejected
            self._just_failed[rank] = call

    def _carries_on(self, rank: int) -> None:
        if (call := self._just_failed.pop(rank, None)) is not None:
            call.handled = True
            if call.rejected:
                self._refusals.setdefault(call.channel, Counter())[rank] += 1
            else:
                self._open_calls.give_up_on(call)

    def _swallowed_error(self, now: float) -> Sequence[Finding]:
        """Repeats a rank's own error if that rank carried on, since its peers may wait for ever."""
        errors = [finding for finding in self._withdrawn.values() if finding is not None]
        if not errors or not self._stalls or now - self._since.setdefault("error", now) < _SWALLOWED_SECONDS:
            return ()
        self._concluded = True
        return errors[:1]

    def _settled_fault(self, now: float, over: bool) -> Fault | None:
        found = next((fault for fault in self._faults() if not self._excused(fault)), None)
        if found is None:
            self._since = {}
            return None
        key = (found.finding.code, found.calls[0].event.group)
        self._since = {key: self._since.get(key, now)}
        # Once a rank has died of a mismatch, the run is about to be stopped.
        urgent = over or (bool(self._failed) and found in self._open_calls.faults)
        return found if urgent or now - self._since[key] >= SETTLE_SECONDS else None

    def _faults(self) -> Iterator[Fault]:
        """Causes come before their effects."""
        early = list(self._open_calls.early_faults(self._failed))
        yield from (fault for fault in early if fault.finding.code == "group-mismatch")
        yield from self._open_calls.faults
        yield from early
        if steps := self._open_calls.queues.cycle():
            yield hangs.queue_cycle(steps)
        graph = WaitGraph(self._open_calls, self._stalls)
        yield from self._missing_ranks(graph)
        if graph.blocked and not self._failed:
            doomed = graph.doomed(self._finished)
            if cycle := graph.cycle(doomed):
                yield hangs.deadlock(graph, doomed, cycle, self._open_calls)

    def _missing_ranks(self, graph: WaitGraph) -> Iterator[Fault]:
        if not self._finished and not self._closed:
            return
        blocked = [thread for threads in graph.blocked.values() for thread in threads]
        for calls, need, is_connecting in self._needs(blocked):
            closed = self._closed.get(calls[0].event.group, ())
            absent = [rank for rank in need.ranks if rank in self._finished or rank in closed]
            if not absent or not self._failed.isdisjoint(need.ranks):
                continue
            if need.any_one and len(absent) < len(need.ranks):
                continue
            last_calls = [self._history.recent[rank][-1] for rank in absent if self._history.recent[rank]]
            waits = [thread for thread in blocked if thread.call in calls]
            if crossing := self._open_calls.crossing(calls[0]):
                yield hangs.crossed_transfer(calls[0], crossing, waits)
            else:
                yield hangs.missing_rank(calls, absent, last_calls, waits, is_connecting=is_connecting)

    def _needs(self, blocked: Sequence[Blocked]) -> Iterator[tuple[Sequence[Posted], Need, bool]]:
        """Calls that the program counts on, whom they need, and whether only for their communicator."""
        for thread in blocked:
            if thread.is_connecting and thread.call.is_transfer and thread.call.event.communicator == "group":
                yield self._open_calls.connections.partners(thread.call), thread.need, True
        for calls in self._awaited([thread.call for thread in blocked]):
            yield calls, self._open_calls.need(calls[0]), False

    def _awaited(self, blocked: Sequence[Posted]) -> Iterator[Sequence[Posted]]:
        """Unmatched calls that the program counts on. A receive that nobody waits for is only a listener."""
        for calls in self._open_calls.oldest_collectives():
            # A rank whose call has failed or has a time-out may be about to deal with that.
            if not any((c.time_limited or c.failed) and c.rank not in self._failed for c in calls):
                yield calls
        fatal = [
            call for rank, call in self._just_failed.items() if rank in self._failed and not call.rejected
        ]
        for call in (*blocked, *fatal):
            is_collective = not call.is_transfer and call.event.op != "new_group"
            if not is_collective and self._open_calls.find(call.rank, call.event.id):
                yield self._open_calls.partners(call) or (call,)
        # A device cannot finish a transfer that is never answered, whether or not the host waits for it yet.
        for call in self._open_calls.queued_transfers():
            if not call.time_limited and not call.failed:
                yield (call,)
        if len(self._finished) == self._size:
            yield from (calls for calls in self._open_calls.unmatched() if calls[0].event.op == "send")

    def _excused(self, fault: Fault) -> bool:
        """Switched off, or about a call that torch refused as the program expected, as in `pytest.raises`."""
        if fault.ignored or any(call.rejected and call.handled for call in fault.calls):
            return True
        # A refused call still takes its place here, so ranks stay in step only if all were refused alike.
        groups = {call.channel: call.group for call in fault.calls if call.channel in self._refusals}
        return any(
            len({self._refusals[key][rank] for rank in group.members}) > 1 for key, group in groups.items()
        )
