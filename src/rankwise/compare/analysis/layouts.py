"""The ways in which pieces could make a whole, when nobody has declared how it was cut.

Ranks form a grid of up to three dimensions. Along each, and across one rank's repeated calls, pieces are
copies, terms of a sum, or slices along an axis. Shapes rule most layouts out, and values choose one.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from rankwise.compare.analysis import blocks
from rankwise.compare.analysis.blocks import Block
from rankwise.compare.recording import Summary, TensorEntry

Shape = tuple[int, ...]
Role = Literal["copies", "terms"] | int
"""A number is the axis along which the pieces are slices."""

_GRID_DIMENSIONS = 3


class Piece(NamedTuple):
    rank: int
    entry: TensorEntry


class PieceLayout(NamedTuple):
    across_calls: Role
    across_ranks: tuple[tuple[int, Role], ...]
    """The size and role of each dimension of the grid, from that of neighbouring ranks outwards."""
    shape: Shape


class Pieces:
    """All that one run recorded of one tensor."""

    def __init__(self, pieces: Sequence[Piece], *, may_be_terms: bool) -> None:
        self.all = pieces
        self.blocks = [Block.of(piece.entry.summary) for piece in pieces]
        forms = {piece.entry.summary.form for piece in pieces}
        self._are_disjoint = forms == {"padded"}
        self._may_be_terms = may_be_terms or forms != {"plain"}
        self._by_rank: dict[int, list[Block]] = {}
        for piece, block in zip(pieces, self.blocks, strict=True):
            self._by_rank.setdefault(piece.rank, []).append(block)

    @property
    def ranks(self) -> list[int]:
        return list(self._by_rank)

    @property
    def entry(self) -> TensorEntry:
        return self.all[0].entry

    @property
    def calls(self) -> int:
        return max(map(len, self._by_rank.values()))

    def rows(self) -> int:
        """In all, counting ranks that hold the same once."""
        held: dict[int, list[Summary]] = {}
        for piece in self.all:
            held.setdefault(piece.rank, []).append(piece.entry.summary)
        return sum(summary.shape[0] for own in set(map(tuple, held.values())) for summary in own)

    def call_by_call(self) -> list[Block]:
        return [own[call] for call in range(self.calls) for own in self._by_rank.values() if call < len(own)]

    def layouts(self) -> list[PieceLayout]:
        shapes = tuple(tuple(block.shape for block in own) for own in self._by_rank.values())
        return _layouts(shapes, self._may_be_terms)

    def assemble(self, layout: PieceLayout) -> Block | None:
        """None if the layout would add up pieces that are plainly copies."""
        level = [self._merge(own, layout.across_calls) for own in self._by_rank.values()]
        for size, role in layout.across_ranks:
            groups = [level[start : start + size] for start in range(0, len(level), size)]
            if role == "terms" and all(map(_are_copies, groups)):
                return None
            level = [self._merge(group, role) for group in groups]
        return level[0]

    def _merge(self, parts: Sequence[Block], role: Role) -> Block:
        if len(parts) == 1:
            return parts[0]
        if role == "copies":
            return blocks.one_of(parts)
        if role == "terms":
            return blocks.added(parts, are_disjoint=self._are_disjoint)
        return blocks.joined(parts, role)


def _are_copies(parts: Sequence[Block]) -> bool:
    return parts[0].norm > 0 and all(blocks.gap_between(parts[0], part) == 0 for part in parts[1:])


@functools.lru_cache(maxsize=1024)
def _layouts(shapes: tuple[tuple[Shape, ...], ...], may_be_terms: bool) -> list[PieceLayout]:
    slices: list[Role] = list(range(len(shapes[0][0])))
    call_roles: list[Role] = ["copies"]
    if any(len(own) > 1 for own in shapes):
        call_roles += slices
    roles: list[Role] = ["copies", *slices]
    if may_be_terms:
        roles.append("terms")
    layouts = []
    for call_role in call_roles:
        if level := _merged_shapes(shapes, call_role):
            layouts += [PieceLayout(call_role, *grid) for grid in _grids(level, roles, ())]
    return sorted(layouts, key=lambda layout: len(layout.across_ranks))


def _grids(
    shapes: list[Shape], roles: list[Role], inner: tuple[tuple[int, Role], ...]
) -> Iterator[tuple[tuple[tuple[int, Role], ...], Shape]]:
    if len(shapes) == 1:
        yield inner, shapes[0]
    elif len(inner) < _GRID_DIMENSIONS:
        for size in (size for size in range(2, len(shapes) + 1) if len(shapes) % size == 0):
            groups = [shapes[start : start + size] for start in range(0, len(shapes), size)]
            for role in roles:
                if (not inner or role != inner[-1][1]) and (level := _merged_shapes(groups, role)):
                    yield from _grids(level, roles, (*inner, (size, role)))


def _merged_shapes(groups: Sequence[Sequence[Shape]], role: Role) -> list[Shape] | None:
    merged = []
    for group in groups:
        if isinstance(role, int):
            rests = {(len(shape), shape[:role], shape[role + 1 :]) for shape in group}
            if len(rests) > 1 or role >= len(group[0]):
                return None
            merged.append((*group[0][:role], sum(shape[role] for shape in group), *group[0][role + 1 :]))
        elif len(set(group)) > 1:
            return None
        else:
            merged.append(group[0])
    return merged
