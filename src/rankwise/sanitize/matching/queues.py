"""What waits for what on the devices. With NCCL a call returns once it is queued, so no host shows it.

A queued call starts when the calls that it was queued behind have finished. It finishes when it and all its
partners have started. So calls that have all been made may still wait for each other in a cycle, which is a
deadlock whatever the hosts do. Any other call that cannot finish is held up, in the end, by one that some
rank has not answered. A host that waits for the former therefore waits for that rank.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rankwise.sanitize.matching.calls import Posted

_Key = tuple[int, int]
"""A rank and the id of one of its calls. A batch goes by the id of its first call."""

_MOST_HELD = 100_000


@dataclass(slots=True, eq=False)
class _Held:
    """Calls that have met, but of which some are queued behind unfinished ones."""

    calls: Sequence[Posted]
    ahead: dict[_Key, Posted]
    """Each unfinished batch, with the one of `calls` that is behind it."""


class DeviceQueues:
    def __init__(self) -> None:
        self._unfinished: dict[_Key, Posted] = {}
        self._batches: dict[_Key, dict[int, Posted]] = {}
        """The same calls by their batches. A call outside a batch is a batch of one."""
        self._held: dict[Posted, _Held] = {}
        self._behind: dict[_Key, list[_Held]] = {}

    def post(self, call: Posted) -> None:
        self._unfinished[call.rank, call.event.id] = call
        self._batches.setdefault(_batch_of(call), {})[call.event.id] = call

    def matched(self, calls: Sequence[Posted]) -> None:
        ahead = {key: call for call in calls for key in self._ahead_of(call)}
        if not ahead or len(self._held) >= _MOST_HELD:
            self.finish(calls)
            return
        held = _Held(calls, ahead)
        self._held.update(dict.fromkeys(calls, held))
        for key in ahead:
            self._behind.setdefault(key, []).append(held)

    def finish(self, calls: Sequence[Posted]) -> None:
        """Forgets these calls, and all that they alone held up."""
        finished = list(calls)
        while finished:
            call = finished.pop()
            if self._unfinished.pop((call.rank, call.event.id), None) is None:
                continue
            self._held.pop(call, None)
            key = _batch_of(call)
            del self._batches[key][call.event.id]
            if self._batches[key]:
                continue
            del self._batches[key]
            for held in self._behind.pop(key, ()):
                del held.ahead[key]
                if not held.ahead:
                    finished += held.calls

    def find(self, rank: int, call_id: int) -> Posted | None:
        """None once the call can finish."""
        return self._unfinished.get((rank, call_id))

    def cause(self, call: Posted, known: dict[Posted, Posted | None]) -> Posted | None:
        """An unanswered call at the head of a queue that holds this one up. None if a cycle does.

        Where there are several, any will do: once it is answered, the next is found. `known` remembers the
        answers, since the ranks of a large run mostly wait for the same calls.
        """
        path = []
        cause: Posted | None = call
        while call not in known:
            known[call] = None
            path.append(call)
            held = self._held.get(call)
            key = next(iter(held.ahead) if held else self._ahead_of(call), None)
            if key is None:
                break
            cause = call = next(iter(self._batches[key].values()))
        else:
            cause = known[call]
        known.update(dict.fromkeys(path, cause))
        return cause

    def cycle(self) -> list[tuple[Posted, Posted]]:
        """Calls that wait for each other: each with the call of the same rank that it is queued behind."""
        explored: set[_Held] = set()
        for start in self._held.values():
            if start in explored:
                continue
            explored.add(start)
            path = {start: self._steps_from(start)}
            steps: list[tuple[Posted, Posted]] = []
            while path:
                step = next(next(reversed(path.values())), None)
                if step is None:
                    path.popitem()
                    del steps[-1:]
                    continue
                target = self._held[step[1]]
                if target in path:
                    return [*steps[list(path).index(target) :], step]
                if target not in explored:
                    explored.add(target)
                    path[target] = self._steps_from(target)
                    steps.append(step)
        return []

    def _steps_from(self, held: _Held) -> Iterator[tuple[Posted, Posted]]:
        for key, call in held.ahead.items():
            for ahead in self._batches[key].values():
                if ahead in self._held:
                    yield call, ahead

    def _ahead_of(self, call: Posted) -> Iterator[_Key]:
        for batch in call.event.after:
            if (call.rank, batch) in self._batches:
                yield call.rank, batch


def _batch_of(call: Posted) -> _Key:
    event = call.event
    return call.rank, event.id if event.batch is None else event.batch
