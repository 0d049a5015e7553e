"""The blocks that one stream has for small requests, or for large ones."""

import bisect
from dataclasses import dataclass


@dataclass(slots=True, eq=False)
class Block:
    """A stretch of one segment, between its neighbours."""

    address: int
    size: int
    pool: "Pool"
    is_free: bool = True
    is_mapped: bool = True
    """False for addresses of an expandable segment that have no memory behind them."""
    before: "Block | None" = None
    after: "Block | None" = None
    cached_at: int = 0
    """How many large requests had been made when it was last put among the free ones."""

    @property
    def is_whole_segment(self) -> bool:
        return self.before is None and self.after is None

    def split(self, size: int) -> "Block":
        """Keeps the first `size` bytes, and returns the rest."""
        rest = Block(
            self.address + size, self.size - size, self.pool, self.is_free, self.is_mapped, self, self.after
        )
        if self.after is not None:
            self.after.before = rest
        self.size, self.after = size, rest
        return rest

    def absorb(self, after: "Block") -> None:
        self.size, self.after = self.size + after.size, after.after
        if after.after is not None:
            after.after.before = self


class Pool:
    def __init__(self, *, is_small: bool) -> None:
        self.is_small = is_small
        self.free: list[Block] = []
        """Those that are mapped, smallest first."""
        self.starts: list[Block] = []
        """The first block of each of its expandable segments."""

    def first_fitting(self, size: int) -> int:
        """An index into `free`, which is its length if nothing fits."""
        return bisect.bisect_left(self.free, (size, -1), key=_order)

    def add(self, block: Block) -> None:
        bisect.insort(self.free, block, key=_order)

    def remove(self, block: Block) -> None:
        del self.free[bisect.bisect_left(self.free, _order(block), key=_order)]

    def merge(self, block: Block) -> Block:
        """Joins a block to the free neighbours that are mapped as it is. The result is not among `free`."""
        for left, right in ((block, block.after), (block.before, block)):
            neighbour = right if left is block else left
            if left and right and neighbour and neighbour.is_free and neighbour.is_mapped == block.is_mapped:
                if neighbour.is_mapped:
                    self.remove(neighbour)
                left.absorb(right)
                block = left
        return block


def _order(block: Block) -> tuple[int, int]:
    return block.size, block.address
