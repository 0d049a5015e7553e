"""Finds what the reference calls each of a rank's modules and tensors.

A pipeline stage or a rank's experts are often numbered from zero again. Initial values show which part of
the reference they are, and modules without any follow from their neighbours.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rankwise.compare.recording import ModuleInfo, RankRecording, Summary, TensorPlace
from rankwise.compare.summarising import sums_by_axis

_MARK_LENGTH = 3
_UNSURE_BITS = 12


class Outline:
    """The modules and tensors that some ranks used, in the order in which they are declared."""

    def __init__(self, recordings: Sequence[RankRecording]) -> None:
        self.modules: dict[str, ModuleInfo] = {}
        self.places: dict[tuple[str, str], TensorPlace] = {}
        self.initial: list[tuple[str, Summary]] = []
        live = set()
        for recording in recordings:
            initial = {
                entry.key.name: entry.summary for entry in recording.entries if entry.key.phase == "init"
            }
            self.initial += initial.items()
            for module in recording.modules:
                if module.was_called or module.name not in self.modules:
                    self.modules[module.name] = module
            live |= {module.name for module in recording.modules if module.was_called}
            for place in recording.tensors:
                if place.name in initial and (
                    place.is_used or (place.module, place.attribute) not in self.places
                ):
                    self.places[place.module, place.attribute] = place
                    live.add(place.module)
        self.live = [name for name in self.modules if name in live]
        self.later_models = {name for name, module in self.modules.items() if module.is_later_model}
        self.tensors: dict[str, list[TensorPlace]] = {}
        for place in self.places.values():
            self.tensors.setdefault(place.name, []).append(place)

    def ancestors(self, name: str) -> Iterator[str]:
        seen = {name}
        while (parent := self.modules[name].parent) in self.modules and parent not in seen:
            assert parent is not None
            seen.add(name := parent)
            yield name

    @functools.cached_property
    def called_below(self) -> dict[str, set[str]]:
        below: dict[str, set[str]] = {name: set() for name in self.modules}
        for name, module in self.modules.items():
            for ancestor in self.ancestors(name) if module.was_called else ():
                below[ancestor].add(name)
        return below

    def holders_of(self, summary: Summary) -> set[str]:
        """The tensors whose initial values are these, or have these as a slice."""
        names: set[str] = set()
        for marks in _marks(summary):
            names |= self._by_mark.get(marks[0], set())
        return names

    @functools.cached_property
    def _by_mark(self) -> dict[int, set[str]]:
        index: dict[int, set[str]] = {}
        for name, summary in self.initial:
            for marks in _marks(summary):
                for mark in marks:
                    index.setdefault(mark, set()).add(name)
        return index


def _marks(summary: Summary) -> Iterator[list[int]]:
    """For each axis, a number for each run of neighbouring indices. A cut along that axis keeps them."""
    for sums in sums_by_axis(summary):
        if sums.size and sums[1].any():
            weights = np.sqrt(np.arange(1.0, min(_MARK_LENGTH, sums.shape[1]) + 1))
            runs = np.convolve(sums[1], weights, mode="valid")
            yield (runs.view(np.int64) >> _UNSURE_BITS).tolist()


@dataclass
class Names:
    """From one rank's names to the reference's."""

    modules: dict[str, str]
    tensors: dict[str, str]
    fragments: set[str]
    """The reference's modules of which this rank has only a part."""
    successors: set[str]
    """Tensors of a model that was made anew, as on resuming, where the reference goes on with its first."""


def translate(own: Outline, reference: Outline) -> Names:
    # Several models are named in the order of their first calls, which may depend on the data.
    is_plain = own.places.keys() == reference.places.keys() and not own.later_models
    anchors = {} if is_plain else _anchors(own, reference)
    modules = _Matcher(own, reference).match(anchors)
    renewed = _renewed_modules(own, modules)
    modules |= renewed
    tensors = dict(anchors)
    for place in own.places.values():
        module = modules.get(place.module) if place.module else ""
        if module is not None and (module, place.attribute) in reference.places:
            tensors.setdefault(place.name, reference.places[module, place.attribute].name)
    fragments = set()
    for name, counterpart in modules.items():
        is_whole = reference.called_below[counterpart] <= set(map(modules.get, own.called_below[name]))
        if own.modules[name].was_called and not is_whole:
            fragments.add(counterpart)
    successors = {place.name for place in own.places.values() if place.module in renewed}
    return Names(modules, tensors, fragments, successors)


def _anchors(own: Outline, reference: Outline) -> dict[str, str]:
    """The tensors whose values leave no doubt."""
    holders: dict[str, str] = {}
    for name, summary in own.initial:
        candidates = reference.holders_of(summary)
        if len(candidates) == 1 and name in own.tensors:
            holders.setdefault(candidates.pop(), name)
    return {name: counterpart for counterpart, name in holders.items()}


def _renewed_modules(own: Outline, matches: dict[str, str]) -> dict[str, str]:
    renewed = {}
    for name, module in own.modules.items():
        model, _, path = name.partition(".")
        earlier = path or module.kind
        is_new = model in own.later_models and own.modules[model].first_step > 1
        if is_new and name not in matches and earlier in matches:
            renewed[name] = matches[earlier]
    return renewed


class _Matcher:
    def __init__(self, own: Outline, reference: Outline) -> None:
        self._own = own
        self._reference = reference
        self._matches: dict[str, str] = {}
        self._taken: set[str] = set()

    def match(self, anchors: dict[str, str]) -> dict[str, str]:
        for name, counterpart in anchors.items():
            for place in self._own.tensors[name]:
                self._match_holder(place, self._reference.tensors.get(counterpart, []))
        is_renamed = any(name != counterpart for name, counterpart in self._matches.items())
        if is_renamed:
            self._match_ancestors()
            self._match_neighbours(self._own.live, self._reference.live)
            self._match_neighbours(self._own.live[::-1], self._reference.live[::-1])
        for name in self._own.modules:
            self._pair(name, name, of_any_kind=not is_renamed)
        return self._matches

    def _match_holder(self, place: TensorPlace, counterparts: list[TensorPlace]) -> None:
        """A tied weight has several modules to choose from."""
        modules = [other.module for other in counterparts if other.attribute == place.attribute]
        modules.sort(key=lambda module: module != place.module)
        for of_any_kind, module in itertools.product((False, True), modules):
            self._pair(place.module, module, of_any_kind=of_any_kind)

    def _match_ancestors(self) -> None:
        for name, counterpart in list(self._matches.items()):
            for pair in zip(self._own.ancestors(name), self._reference.ancestors(counterpart), strict=False):
                self._pair(*pair)

    def _match_neighbours(self, own: list[str], reference: list[str]) -> None:
        following = dict(itertools.pairwise(reference))
        for name, neighbour in itertools.pairwise(own):
            if self._matches.get(name) in following:
                self._pair(neighbour, following[self._matches[name]])

    def _pair(self, name: str, counterpart: str, *, of_any_kind: bool = False) -> None:
        ours, theirs = self._own.modules.get(name), self._reference.modules.get(counterpart)
        if ours is None or theirs is None or name in self._matches or counterpart in self._taken:
            return
        if of_any_kind or ours.kind == theirs.kind:
            self._matches[name] = counterpart
            self._taken.add(counterpart)
