"""What memory analysis hands to reports. These types are also the JSON of `rankwise memory`."""

import msgspec


class Holding(msgspec.Struct, frozen=True, kw_only=True):
    """The allocations of one kind that one line made and that are alive at some moment."""

    kind: str
    bytes: int
    count: int
    path: str = ""
    """Empty when no line of the user's is known."""
    line: int = 0
    library_path: str = ""
    """With `library_line`, the line inside an installed package that the user's line led to."""
    library_line: int = 0
    source: str = ""
    library_source: str = ""
    """The text of the two lines, for a snapshot of code that is on this machine."""
    what: str = ""
    """In plain words, such as `gradient accumulation in backward`."""
    stack: tuple[str, ...] = ()


class Moment(msgspec.Struct, frozen=True, kw_only=True):
    event: int
    """How many allocator events came before it."""
    seconds: float | None = None
    allocated_bytes: int
    active_bytes: int
    kinds: dict[str, int]
    holdings: tuple[Holding, ...]
    """Largest first."""


class Fragmentation(msgspec.Struct, frozen=True, kw_only=True):
    """The allocator's cache when the snapshot was taken."""

    reserved_bytes: int = 0
    free_bytes: int = 0
    trapped_bytes: int = 0
    """Free, but in a segment that is partly in use, so it cannot be given back to the device."""
    largest_free_block_bytes: int = 0


class DeviceMemory(msgspec.Struct, frozen=True, kw_only=True):
    file: str
    index: int
    peak_bytes: int
    """The most requested bytes allocated at once."""
    peak_active_bytes: int
    peak_reserved_bytes: int
    start_bytes: int
    final_bytes: int
    events: int
    out_of_memory_events: int
    fragmentation: Fragmentation
    peak: Moment


class DeviceTimeline(msgspec.Struct, frozen=True, kw_only=True):
    device: DeviceMemory
    points: tuple[tuple[int, int, int, int], ...]
    """Event, then allocated, active and reserved bytes, thinned so that peaks survive."""
    peaks: tuple[Moment, ...]
    """The high points of the curve, in order; `device.peak` is among them."""
    failures: tuple[int, ...] = ()
    """The events at which the device ran out of memory."""


class Difference(msgspec.Struct, frozen=True, kw_only=True):
    """What one line holds at the peak of each compared device."""

    where: str
    kind: str
    bytes: tuple[int, ...]


class Comparison(msgspec.Struct, frozen=True, kw_only=True):
    labels: tuple[str, ...]
    peak_bytes: tuple[int, ...]
    differences: tuple[Difference, ...]
    """Widest spread first."""
