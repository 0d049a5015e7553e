"""Matches the calls of ranks that each ran alone, as in a dry run.

Such a rank never waited for a peer, so its events go on past calls that would have blocked it. They are given
to the matcher in turns, and each rank is held at a call that blocks its host until that call's partners have
come. A rank that is still held when no other can go on has stalled, just as it would have said itself.
"""

from collections.abc import Collection, Iterator, Sequence

from msgspec.structs import replace

from rankwise.records import comm
from rankwise.records.checked import Checked
from rankwise.records.finding import Finding
from rankwise.records.run import Attachment
from rankwise.sanitize.collectives import TRANSFERS, collective_named
from rankwise.sanitize.matching.matcher import Matcher
from rankwise.support.spool import Spool

_EVENTS_IN_A_TURN = 16
_LONG_ENOUGH_SECONDS = 3600


class _Playback:
    """One rank's events."""

    def __init__(self, spool: Spool) -> None:
        self.events: Iterator[comm.Event] = map(comm.decode, spool)
        self.held_by: tuple[comm.Wait, ...] = ()
        self.last_stall: tuple[comm.Wait, ...] = ()
        """What the rank itself last waited for, unless it went on."""
        self.has_ended = False
        self._told_sizes: dict[str, bool] = {}
        """For each group in which it has exchanged whole numbers, whether that was its latest call."""

    def without_guessed_shapes(self, event: comm.CommEvent) -> comm.CommEvent:
        """Ranks tell each other sizes before they exchange data. Alone, each has taken its own for theirs."""
        is_exchange = event.op.startswith("all_to_all")
        is_guessed = self._told_sizes.get(event.group, False) or (
            is_exchange and event.group in self._told_sizes
        )
        if _tells_sizes(event):
            self._told_sizes[event.group] = True
        elif event.group in self._told_sizes:
            self._told_sizes[event.group] = False
        if event.pickled or (is_guessed and (is_exchange or collective_named(event.op).gathers)):
            return replace(event, inputs=_shapeless(event.inputs), outputs=_shapeless(event.outputs))
        return event


class Rehearsal:
    """Implements `Watcher`, for one poll after all events. A rank that was not said to end is stuck."""

    def __init__(self, size: int, present: Collection[int]) -> None:
        self._size = size
        self._present = frozenset(present)
        self._matcher = Matcher(size, self._present)
        self._spools = {rank: Spool() for rank in sorted(present)}
        self._endings: dict[int, bool] = {}

    def receive(self, rank: int, events: Sequence[bytes]) -> None:
        self._spools[rank].extend(events)

    def rank_ended(self, rank: int, *, cleanly: bool) -> None:
        self._endings[rank] = cleanly

    def poll(self, now: float) -> Sequence[Finding]:
        playbacks = {rank: _Playback(spool) for rank, spool in self._spools.items()}
        while sum(self._take_turn(rank, playback) for rank, playback in playbacks.items()):
            pass
        for rank in range(self._size):
            playback = playbacks.get(rank)
            if playback is None or (playback.has_ended and rank in self._endings):
                self._matcher.rank_ended(rank, cleanly=self._endings.get(rank, True))
            else:
                self._matcher.take(rank, comm.Stalled(playback.held_by or playback.last_stall))
        # The first look only starts the time for which a fault must stand.
        return self._matcher.poll(now) or self._matcher.poll(now + _LONG_ENOUGH_SECONDS)

    def stranded(self) -> frozenset[int]:
        return self._matcher.stranded()

    def leaked(self) -> bool:
        return self._matcher.leaked()

    def attachments(self) -> Sequence[Attachment]:
        return self._matcher.attachments()

    def checked(self) -> Checked:
        return self._matcher.checked()

    def _take_turn(self, rank: int, playback: _Playback) -> bool:
        """Whether the rank went on."""
        for taken in range(_EVENTS_IN_A_TURN):
            if playback.held_by and self._matcher.is_blocked(rank, playback.held_by[0]):
                return taken > 0
            playback.held_by = ()
            event = next(playback.events, None)
            if event is None:
                playback.has_ended = True
                return taken > 0
            self._play(rank, playback, event)
        return True

    def _play(self, rank: int, playback: _Playback, event: comm.Event) -> None:
        if isinstance(event, comm.Stalled):
            playback.last_stall = event.waits
        elif not isinstance(event, comm.CommEvent):
            self._matcher.take(rank, event)
        elif event.op not in TRANSFERS or event.peer in self._present:
            self._matcher.take(rank, playback.without_guessed_shapes(event))
            playback.last_stall = ()
            line = event.origin.lines[0] if event.origin.lines else None
            if event.blocks_host:
                playback.held_by = (comm.Wait((event.id,), line),)
            elif event.connects:
                playback.held_by = (comm.Wait((event.id,), line, connecting=True),)
        elif event.connects and event.communicator == "group":
            self._matcher.take_arrival(rank, event)


def _tells_sizes(event: comm.CommEvent) -> bool:
    spreads = event.op.startswith(("all_gather", "all_to_all")) or event.reduce_op in ("MAX", "MIN")
    return (
        spreads and not event.pickled and all(tensor.dtype in ("int32", "int64") for tensor in event.inputs)
    )


def _shapeless(tensors: Sequence[comm.TensorInfo]) -> tuple[comm.TensorInfo, ...]:
    return tuple(comm.TensorInfo(tensor.dtype, ()) for tensor in tensors[:1])
