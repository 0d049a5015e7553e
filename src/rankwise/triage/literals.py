"""Finds the few patterns that may match a text, so that a long ledger costs no more than a short one."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

_PIECE = 4


class LiteralIndex:
    """Each pattern is filed under the rarest four characters of the literal text that it needs."""

    def __init__(self, literals_of_patterns: Iterable[Sequence[str]]) -> None:
        self.unfiled: list[int] = []
        """The numbers of the patterns that have too little literal text, and so may match anything."""
        self._numbers: dict[str, list[int]] = defaultdict(list)
        pieces_of_patterns = [_pieces(literals) for literals in literals_of_patterns]
        uses = Counter(piece for pieces in pieces_of_patterns for piece in pieces)
        for number, pieces in enumerate(pieces_of_patterns):
            if pieces:
                self._numbers[min(sorted(pieces), key=uses.__getitem__)].append(number)
            else:
                self.unfiled.append(number)

    def filed_under(self, text: str) -> list[int]:
        if not self._numbers:
            return []
        found = self._numbers.keys() & _pieces([text])
        return sorted(number for piece in found for number in self._numbers[piece])


def _pieces(texts: Iterable[str]) -> set[str]:
    return {text[start : start + _PIECE] for text in texts for start in range(len(text) - _PIECE + 1)}
