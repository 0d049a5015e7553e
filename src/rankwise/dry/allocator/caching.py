"""The rules by which CUDA's caching allocator reserves, splits, reuses and gives back memory.

Sizes are rounded, and each stream has a pool for requests of up to 1 MiB and one for larger ones. A request
takes the smallest free block that fits, or else new memory from the device: a segment of its own, or with
expandable segments, more pages at the end of the pool's segment. Memory goes back to the device only when
that has no more.
"""

from collections.abc import Callable

from rankwise.dry.allocator.pool import Block, Pool
from rankwise.dry.allocator.settings import MIB, AllocatorSettings

GRAIN = 512
UNLIMITED = 2**62

_LARGEST_SMALL_REQUEST = MIB
_SMALL_SEGMENT = 2 * MIB
_LARGEST_SHARED_REQUEST = 10 * MIB
_SEGMENT_SPACING = 2**48
"""In pages, so that no two expandable segments of a pool share an address."""


def round_up(size: int, grain: int) -> int:
    return -(-size // grain) * grain


class CachingAllocator:
    def __init__(
        self, settings: AllocatorSettings, room: int, allowed: int, place: Callable[[int], int] | None = None
    ) -> None:
        """The device has `room` bytes for it, of which the process has `allowed` itself some.

        `place(size)` is the address of a new segment, which decides between free blocks of equal size.
        """
        self.reserved = 0
        self.retries = 0
        """How often the whole cache was given back to serve a request."""
        self._settings = settings
        self._max_split_size = settings.max_split_size or UNLIMITED
        self._room, self._allowed = room, allowed
        self._expandable_size = room + room // 8
        self._place = place or self._place_below
        self._lowest_address = UNLIMITED
        self._pools: dict[tuple[int, bool], Pool] = {}
        self._held: dict[int, Block] = {}
        self._large_requests = 0

    def allocate(self, requested: int, stream: int) -> Block | None:
        """None if the device is out of memory."""
        size, pool = self._request(requested, stream)
        self._large_requests += not pool.is_small
        block = self._cached_block(pool, size) or self._new_block_if_room(pool, size)
        return block and self._take(block, size)

    def allocate_past_limit(self, requested: int, stream: int) -> Block:
        """For a request that has just failed. The limit grows to what is then reserved."""
        size, pool = self._request(requested, stream)
        block = self._take(self._cached_block(pool, size) or self._new_block(pool, size), size)
        self._room, self._allowed = max(self._room, self.reserved), max(self._allowed, self.reserved)
        return block

    def hold(self, name: int, block: Block) -> None:
        """The program has freed it, but another stream may still be using it."""
        self._held[name] = block

    def release(self, name: int) -> None:
        """For a block that is held under this name, unless emptying the cache has released it already."""
        if block := self._held.pop(name, None):
            block.is_free = True
            self._cache(block.pool.merge(block))

    def empty_cache(self) -> None:
        for name in list(self._held):
            self.release(name)
        for pool in self._pools.values():
            for block in list(pool.free):
                if self._settings.is_expandable:
                    self._unmap(block)
                elif block.is_whole_segment:
                    self._give_back(block)
            pool.starts = [start for start in pool.starts if start.is_mapped or not start.is_whole_segment]

    def _request(self, requested: int, stream: int) -> tuple[int, Pool]:
        size = self._rounded(requested)
        key = (stream, size <= _LARGEST_SMALL_REQUEST)
        if key not in self._pools:
            self._pools[key] = Pool(is_small=key[1])
        return size, self._pools[key]

    def _rounded(self, size: int) -> int:
        by_interval = self._settings.divisions
        divisions = by_interval[min(max(size.bit_length() - MIB.bit_length(), 0), len(by_interval) - 1)]
        if divisions > 1 and size > GRAIN * divisions:
            return round_up(size, (1 << size.bit_length() - 1) // divisions)
        return round_up(max(size, 1), GRAIN)

    def _cached_block(self, pool: Pool, size: int) -> Block | None:
        free, index = pool.free, pool.first_fitting(size)
        if index == len(free):
            return None
        # A block that can grow is as large as it can become, and so is kept for last.
        while index + 1 < len(free) and _size_when_grown(free[index + 1]) < _size_when_grown(free[index]):
            index += 1
        found = free[index].size
        if size < self._max_split_size <= found:
            return None
        slack = self._settings.max_non_split_rounding or self._settings.large_segment_size
        if size >= self._max_split_size and found >= size + slack:
            return None
        return free.pop(index)

    def _take(self, block: Block, size: int) -> Block:
        spare = block.size - size
        if block.pool.is_small or self._settings.is_expandable:
            is_split = spare >= GRAIN
        else:
            is_split = size < self._max_split_size and spare > _LARGEST_SMALL_REQUEST
        if is_split:
            self._cache(block.split(size))
        block.is_free = False
        return block

    def _cache(self, block: Block) -> None:
        block.cached_at = self._large_requests
        block.pool.add(block)

    def _new_block_if_room(self, pool: Pool, size: int) -> Block | None:
        if self._settings.collection_threshold and self._allowed < UNLIMITED:
            self._collect_garbage()
        if self._has_room(pool, size) or (
            self._give_back_oversized(pool, size) and self._has_room(pool, size)
        ):
            return self._new_block(pool, size)
        self.retries += 1
        self.empty_cache()
        return self._new_block(pool, size) if self._has_room(pool, size) else None

    def _has_room(self, pool: Pool, size: int) -> bool:
        needed = segment = self._segment_size(size)
        if self._settings.is_expandable:
            start = self._place_to_grow(pool, size)
            needed = sum(pages for _, pages in self._gaps_to_map(start, size))
        return self.reserved + segment <= self._allowed and self.reserved + needed <= self._room

    def _segment_size(self, size: int) -> int:
        if size <= _LARGEST_SMALL_REQUEST:
            return _SMALL_SEGMENT
        if size < _LARGEST_SHARED_REQUEST:
            return self._settings.large_segment_size
        return round_up(size, _SMALL_SEGMENT)

    def _new_block(self, pool: Pool, size: int) -> Block:
        if not self._settings.is_expandable:
            segment = self._segment_size(size)
            self.reserved += segment
            return Block(self._place(segment), segment, pool)
        block = self._place_to_grow(pool, size)
        for gap, pages in self._gaps_to_map(block, size):
            if pages < gap.size:
                gap.split(pages)
            gap.is_mapped = True
            self.reserved += pages
            block = pool.merge(gap)
            self._cache(block)
        pool.remove(block)
        return block

    def _place_below(self, size: int) -> int:
        """As CUDA's driver mostly does."""
        self._lowest_address -= size
        return self._lowest_address

    def _page_size(self, pool: Pool) -> int:
        return _SMALL_SEGMENT if pool.is_small else self._settings.large_segment_size

    def _place_to_grow(self, pool: Pool, size: int) -> Block:
        """The first run of free blocks that has a gap, and is long enough once its gaps are mapped."""
        for first in pool.starts:
            block: Block | None = first
            while block is not None:
                if not block.is_mapped:
                    start = block.before if block.before is not None and block.before.is_free else block
                    if _free_run(start, size) >= size:
                        return start
                block = block.after
        # A segment has only an eighth more addresses than the device has memory, and gaps can use them up.
        addresses = round_up(max(self._expandable_size, size), self._page_size(pool))
        first_address = (
            pool.starts[-1].address + _SEGMENT_SPACING * self._page_size(pool) if pool.starts else 0
        )
        pool.starts.append(Block(first_address, addresses, pool, is_mapped=False))
        return pool.starts[-1]

    def _gaps_to_map(self, start: Block, size: int) -> list[tuple[Block, int]]:
        """Each with the bytes of it that a block of `size` at `start` needs."""
        gaps, end = [], start.address + size
        block: Block | None = start
        while block is not None and block.address < end:
            if not block.is_mapped:
                gaps.append(
                    (block, min(block.size, round_up(end - block.address, self._page_size(block.pool))))
                )
            block = block.after
        return gaps

    def _unmap(self, block: Block) -> None:
        """Its whole pages."""
        page = self._page_size(block.pool)
        start, end = round_up(block.address, page), (block.address + block.size) // page * page
        if start >= end:
            return
        block.pool.remove(block)
        if start > block.address:
            head, block = block, block.split(start - block.address)
            self._cache(head)
        if end < block.address + block.size:
            self._cache(block.split(end - start))
        block.is_mapped = False
        self.reserved -= block.size
        block.pool.merge(block)

    def _give_back(self, segment: Block) -> None:
        segment.pool.remove(segment)
        self.reserved -= segment.size

    def _give_back_oversized(self, pool: Pool, size: int) -> bool:
        """The smallest that would make room for the request, or else the largest until they do."""
        if self._settings.max_split_size is None or self._settings.is_expandable:
            return False
        wanted = max(size, self._max_split_size)
        if (index := pool.first_fitting(wanted)) < len(pool.free):
            self._give_back(pool.free[index])
            return True
        while wanted > 0 and pool.free and pool.free[-1].size >= self._max_split_size:
            wanted -= pool.free[-1].size
            self._give_back(pool.free[-1])
        return wanted <= 0

    def _collect_garbage(self) -> None:
        """While too much is held, gives back the large segments that have been idle longer than most."""
        threshold = self._settings.collection_threshold * self._allowed
        large = [block for pool in self._pools.values() if not pool.is_small for block in pool.free]
        idle = [block for block in large if block.is_whole_segment]
        while self.reserved > threshold and idle:
            total = sum(block.cached_at for block in idle)
            for block in [block for block in idle if block.cached_at * len(idle) <= total]:
                self._give_back(block)
                idle.remove(block)


def _size_when_grown(block: Block) -> int:
    after = block.after
    return block.size if after is None or after.is_mapped else block.size + after.size


def _free_run(block: Block | None, enough: int) -> int:
    length = 0
    while block is not None and block.is_free and length < enough:
        length, block = length + block.size, block.after
    return length
