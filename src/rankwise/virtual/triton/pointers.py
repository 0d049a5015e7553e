"""Follows a kernel's loads and stores: whether each is inside its argument, and which bytes were touched.

An address has 48 bits. The bits above them say which argument a pointer was worked out from, so an access
is out of bounds even where it lands in another tensor.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from triton.runtime import interpreter

from rankwise._torch.compiler.triton_kernels import touch_bytes
from rankwise.records.finding import Finding, locate
from rankwise.support.frames import Route, calling_route
from rankwise.virtual import faults, state
from rankwise.virtual.module import memory

Addresses = NDArray[np.uint64]
Lanes = NDArray[np.bool_]

_MARK_SHIFT = np.uint64(48)
_ADDRESS_BITS = np.uint64(2**48 - 1)
_MOST_RUNS = 64
# For each of the interpreter's accesses: the places of its pointers and its mask, and whether it writes.
_ACCESSES = {
    "create_masked_load": (0, 1, False),
    "create_masked_store": (0, 2, True),
    "create_atomic_rmw": (1, 3, True),
    "create_atomic_cas": (0, None, True),
}


@dataclass
class _Argument:
    name: str
    tensor: torch.Tensor

    def __post_init__(self) -> None:
        storage = self.tensor.untyped_storage()
        self.start, self.size = storage.data_ptr(), storage.nbytes()
        self.read, self.written = _Footprint(self.size), _Footprint(self.size)

    def holds(self, addresses: Addresses, width: int) -> Lanes:
        return (addresses >= self.start) & (addresses + np.uint64(width) <= self.start + self.size)

    def note(self, addresses: Addresses, width: int, writes: bool) -> None:
        if addresses.size:
            (self.written if writes else self.read).add(addresses - np.uint64(self.start), width)


class _Footprint:
    """A flag for each byte of a storage. Pages of flags that are never set cost nothing."""

    def __init__(self, size: int) -> None:
        self._size, self._low, self._high = size, size, 0

    @functools.cached_property
    def _flags(self) -> NDArray[np.uint8]:
        return np.zeros(self._size // 8 + 1, np.uint64).view(np.uint8)

    def add(self, offsets: Addresses, width: int) -> None:
        words = self._flags.view(f"u{width}")
        words[offsets // np.uint64(width)] = np.iinfo(words.dtype).max
        self._low, self._high = (
            min(self._low, int(offsets.min())),
            max(self._high, int(offsets.max()) + width),
        )

    def runs(self) -> tuple[list[tuple[int, int, int, int]], bool]:
        """As `touch_bytes` takes them, and whether they are exactly the bytes that were touched."""
        if self._low >= self._high:
            return [], True
        is_touched = np.pad(self._flags[self._low : self._high] != 0, 1)
        edges = np.flatnonzero(is_touched[1:] != is_touched[:-1]) + self._low
        starts, lengths = edges[::2], edges[1::2] - edges[::2]
        distances = np.diff(starts)
        if len(starts) > 1 and np.ptp(lengths) == 0 and np.ptp(distances) == 0:
            return [(int(starts[0]), len(starts), int(distances[0]), int(lengths[0]))], True
        if len(starts) <= _MOST_RUNS:
            return [
                (int(start), 1, 1, int(length)) for start, length in zip(starts, lengths, strict=True)
            ], True
        return [(self._low, 1, 1, self._high - self._low)], False


class Pointers:
    """Those of one launch."""

    def __init__(self, kernel: str) -> None:
        self._kernel = kernel
        self._launch = calling_route()
        self._arguments: list[_Argument] = []
        self._faults: dict[Route | None, str] = {}
        self._elsewhere = np.zeros(1, np.uint64)

    def mark(self, pointer: Any, value: Any, name: str) -> None:
        tensor = value if isinstance(value, torch.Tensor) else value.base  # As from `triton.reinterpret`.
        if tensor.device.type != state.kind and tensor.numel() and not tensor.is_pinned():
            raise ValueError(f"Pointer argument ({name}) cannot be accessed from Triton (cpu tensor?)")
        argument = _Argument(name, tensor)
        places = [(known.start, known.size) for known in self._arguments]
        # Pointers into one storage can still be compared.
        if (argument.start, argument.size) not in places:
            self._arguments.append(argument)
            places.append((argument.start, argument.size))
        mark = np.uint64(places.index((argument.start, argument.size)) + 1)
        pointer.data = pointer.data | mark << _MARK_SHIFT

    def watch(self, scope: Any) -> None:
        builder = interpreter.interpreter_builder
        for name, roles in _ACCESSES.items():
            scope.set_attr(builder, name, functools.partial(self._access, getattr(builder, name), *roles))

        def as_number(pointer: Any, dtype: Any) -> Any:
            return builder.create_bitcast(
                interpreter.TensorHandle(pointer.data & _ADDRESS_BITS, pointer.dtype), dtype
            )

        scope.set_attr(builder, "create_ptr_to_int", as_number)

    def tell_checkers(self) -> None:
        for route, message in self._faults.items():
            faults.report(faults.Sighting(route, functools.partial(self._out_of_bounds, message, route)))
        touches = []
        for argument in self._arguments:
            touches.append((argument.tensor, False, *argument.read.runs()))
            touches.append((argument.tensor, True, *argument.written.runs()))
        touch_bytes(self._kernel, touches)

    def _access(
        self,
        stock: Callable[..., Any],
        at: int,
        mask_at: int | None,
        writes: bool,
        *arguments: Any,
        **options: Any,
    ) -> Any:
        pointers = arguments[at]
        width = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
        addresses, marks = pointers.data & _ADDRESS_BITS, pointers.data >> _MARK_SHIFT
        is_left = np.ones(marks.shape, bool)
        if mask_at is not None:
            is_left &= arguments[mask_at].data.astype(bool)
        while is_left.any():
            mark = int(marks[is_left][0])
            lanes = is_left & (marks == mark)
            is_left &= ~lanes
            addresses[lanes] = self._checked(mark, addresses[lanes], width, writes)
        plain = interpreter.TensorHandle(addresses, pointers.dtype)
        return stock(*arguments[:at], plain, *arguments[at + 1 :], **options)

    def _checked(self, mark: int, addresses: Addresses, width: int, writes: bool) -> Addresses:
        """A lane that is out of bounds is sent elsewhere, where it reads zero, and the program goes on."""
        argument = self._arguments[mark - 1] if 0 < mark <= len(self._arguments) else None
        is_inside = np.zeros(addresses.shape, bool)
        for candidate in [argument] if argument else self._arguments:
            holds = candidate.holds(addresses, width)
            candidate.note(addresses[holds], width, writes)
            is_inside |= holds
        if argument is None and not is_inside.all():  # As for an address that was kept in a tensor.
            for start, size in self._allocations:
                is_inside |= (addresses >= start) & (addresses + np.uint64(width) <= start + size)
        if is_inside.all():
            return addresses
        where = _describe(argument, int(addresses[~is_inside][0]))
        self._faults.setdefault(calling_route(), f"{self._kernel} {'writes' if writes else 'reads'} {where}")
        self._elsewhere[0] = 0
        return np.where(is_inside, addresses, np.uint64(self._elsewhere.ctypes.data))

    @functools.cached_property
    def _allocations(self) -> list[tuple[int, int]]:
        return [(segment["address"], segment["total_size"]) for segment in memory._snapshot()["segments"]]

    def _out_of_bounds(self, message: str, route: Route | None, rank: int | None) -> Finding:
        locations = locate(route, rank, "the access")
        if route and self._launch and route.line != self._launch.line:
            locations += locate(self._launch, rank, "the launch")
        return Finding(
            code="out-of-bounds",
            message=message,
            hint="give the access a mask, such as mask=offsets < count, and check the grid and the strides.",
            ranks=() if rank is None else (rank,),
            locations=locations,
        )


def _describe(argument: _Argument | None, address: int) -> str:
    if argument is None:
        return f"the address {address:#x}, which is in no tensor"
    tensor = argument.tensor
    element = (address - tensor.data_ptr()) // tensor.element_size()
    room = (argument.start + argument.size - tensor.data_ptr()) // tensor.element_size()
    return f"element {element} of {argument.name}, whose memory ends after {room}"
