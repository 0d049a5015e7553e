"""Sorts two runs' entries by the reference's keys."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from rankwise.compare.analysis.layouts import Piece
from rankwise.compare.analysis.names import Names, Outline, translate
from rankwise.compare.recording import Key, RankRecording, TensorEntry
from rankwise.support.frames import Line


def pieces_by_key(recordings: Iterable[RankRecording]) -> dict[Key, list[Piece]]:
    return _without_idle_copies(
        (recording, recording.entries, _in_use(recording)) for recording in recordings
    )


class Pairing:
    def __init__(self, reference: Sequence[RankRecording], run: Sequence[RankRecording]) -> None:
        self.outline = Outline(reference)
        self.size = len(run)
        self.fragments: set[str] = set()
        self.strangers: set[str] = set()
        """The run's parameters that the reference does not have."""
        self.definitions: dict[str, Line | None] = {}
        self.expected = pieces_by_key(reference)
        used = set().union(*map(_in_use, reference))
        self.unreadable = sorted(used - self.outline.tensors.keys())
        self._first_use = {key.name: key.step for key in self.expected if key.phase == "init"}
        self.actual = _without_idle_copies(map(self._translate, run))

    def _translate(self, recording: RankRecording) -> "_Source":
        own = Outline([recording])
        names = translate(own, self.outline)
        self.fragments |= names.fragments
        for place in own.places.values():
            if place.is_parameter and place.is_used and place.name not in names.tensors:
                self.strangers.add(place.name)
        for name, counterpart in names.modules.items():
            self.definitions[counterpart] = own.modules[name].definition
        entries: list[TensorEntry] = []
        positions: dict[Key, int] = {}
        for entry in recording.entries:
            key = self._key_for(entry.key, names)
            if key is None:
                continue
            if key.phase == "update" and entry.key.name in names.successors and key in positions:
                entries[positions[key]] = replace(entry, key=key)
            else:
                positions[key] = len(entries)
                entries.append(replace(entry, key=key))
        in_use = {names.tensors[name] for name in _in_use(recording) if name in names.tensors}
        return recording, entries, in_use

    def _key_for(self, key: Key, names: Names) -> Key | None:
        name = (names.modules if key.is_activation else names.tensors).get(key.name)
        if name is None or (key.phase == "init" and key.name in names.successors):
            return None
        return replace(
            key, name=name, step=self._first_use.get(name, key.step) if key.phase == "init" else key.step
        )


_Source = tuple[RankRecording, list[TensorEntry], set[str]]
"""A recording, its entries, and the names of the tensors that it used."""


def _in_use(recording: RankRecording) -> set[str]:
    return {place.name for place in recording.tensors if place.is_used}


def _without_idle_copies(sources: Iterable[_Source]) -> dict[Key, list[Piece]]:
    """A copy may lie unused on one rank while another trains it, as in a pipeline."""
    used: dict[Key, list[Piece]] = {}
    idle: dict[Key, list[Piece]] = {}
    for recording, entries, in_use in sources:
        for entry in entries:
            key = entry.key
            used.setdefault(key, [])
            target = used if key.is_activation or key.name in in_use else idle
            target.setdefault(key, []).append(Piece(recording.rank, entry))
    return {key: pieces or idle[key] for key, pieces in used.items()}
