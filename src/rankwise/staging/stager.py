"""The stager that `dcp.async_save` calls."""

import contextlib
import functools
import gc
import traceback
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch

from rankwise._torch.tensors.parts import without_subclass_overrides
from rankwise.devices.pinning import PinError, find_registrar, pin_range
from rankwise.staging import sending
from rankwise.staging.arena import Arena, arena_to_pin, private_arena, shared_arena, torch_pinned_arena
from rankwise.staging.errors import StagingError
from rankwise.staging.layout import Layout
from rankwise.staging.pool import Pool
from rankwise.staging.structure import Structure
from rankwise.staging.transfer import Transfer
from rankwise.support.errors import UsageError

State = TypeVar("State")


class Stager:
    """Copies a state to host memory for `dcp.async_save(state, async_stager=stager)`. Keep one for all saves.

    Memory is reused once nothing refers to the copy in it, and never before.

    Args:
        pin_memory: True pins or raises `PinError`. None pins where it can.
        share_memory: Put copies in shared memory, which a checkpoint process reads with no further copy.
        max_in_flight: How many copies may exist at once. At the bound, `stage` waits for one to be let go.
        timeout: Seconds to wait at the bound before raising `StagingError`.
    """

    should_synchronize_after_execute = False
    _synchronize_after_execute = False  # Torch's `AsyncStager` protocol has both names.

    def __init__(
        self,
        pin_memory: bool | None = None,
        share_memory: bool = False,
        *,
        max_in_flight: int = 2,
        timeout: float = 600.0,
    ) -> None:
        for name, flag in (("pin_memory", pin_memory), ("share_memory", share_memory)):
            if flag not in (True, False, None):
                raise UsageError(f"{name} must be True or False, not {flag!r}")
        if not isinstance(max_in_flight, int) or max_in_flight < 1:
            raise UsageError(f"max_in_flight must be a whole number, 1 or more, not {max_in_flight!r}")
        if not isinstance(timeout, int | float) or not timeout >= 0:
            raise UsageError(f"timeout must be a number of seconds, 0 or more, not {timeout!r}")
        if pin_memory and (share_memory or not torch.accelerator.is_available()):
            find_registrar()  # Fail now, and not hours later at the first save.
        self._max_in_flight = max_in_flight
        self._pool = Pool(functools.partial(_allocate, pin_memory, share_memory), max_in_flight, timeout)
        self._transfer = Transfer()
        sending.install()

    def prepare(self, state_dict: Mapping[str, Any], *, copies: int = 1) -> None:
        """Allocate, fault in and pin the memory for `copies` of this state, ahead of the first save."""
        if not isinstance(copies, int) or not 1 <= copies <= self._max_in_flight:
            raise UsageError(f"copies must be from 1 to max_in_flight={self._max_in_flight}, not {copies!r}")
        if isinstance(state_dict, Mapping):
            state_dict = {key: _as_saved(value) for key, value in state_dict.items()}
        with _reading_state():
            size = Layout(Structure(state_dict).dense).size
        held = [self._pool.lend(size) for _ in range(copies)]
        del held

    def stage(self, state_dict: State) -> State:
        """A finished host copy of the state, which later writes to the state do not change."""
        with _reading_state():
            try:
                staged: State = self._copy(state_dict)
            except BaseException as error:
                # Whoever keeps the error must not keep the arena.
                traceback.clear_frames(error.__traceback__)
                raise
        return staged

    def _copy(self, state: object) -> Any:
        structure = Structure(state)
        layout = Layout(structure.dense)
        placed = layout.place(self._pool.lend(layout.size))
        self._transfer.copy(placed.copies)
        return structure.rebuild(placed.by_id)

    def synchronize_staging(self) -> None:
        """Nothing is left to wait for when `stage` returns."""

    def close(self) -> None:
        """Give back the memory. A copy that is still in use stays valid, and is freed when it is let go."""
        self._pool.clear()

    def __enter__(self) -> "Stager":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _as_saved(value: Any) -> Any:
    """DCP saves a `Stateful` object's state in its place."""
    return value.state_dict() if hasattr(value, "state_dict") and hasattr(value, "load_state_dict") else value


@contextlib.contextmanager
def _reading_state() -> Iterator[None]:
    # Thousands of new tensors would set off collections that find nothing, for a sixth of the time.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        with torch.no_grad(), without_subclass_overrides():
            yield
    except RecursionError:
        raise StagingError("cannot stage the state: it is nested past Python's recursion limit") from None
    finally:
        if was_collecting:
            gc.enable()


def _allocate(pin_memory: bool | None, share_memory: bool, size: int) -> Arena:
    if pin_memory or (pin_memory is None and torch.accelerator.is_available()):
        try:
            return _allocate_pinned(share_memory, size)
        except PinError as error:
            if pin_memory:
                raise
            warnings.warn(f"{error}; staging to memory that is not pinned", stacklevel=1)
    return shared_arena(size) if share_memory else private_arena(size)


def _allocate_pinned(share_memory: bool, size: int) -> Arena:
    if not share_memory and not _torch_sees_pinning_in_place():
        # The second choice, because it rounds sizes up to a power of two and keeps what is freed.
        return torch_pinned_arena(size)
    arena = shared_arena(size) if share_memory else arena_to_pin(size)
    try:
        pin_range(arena.address, arena.size)
    except PinError:
        del arena  # The traceback would keep it.
        raise
    return arena


def _torch_sees_pinning_in_place() -> bool:
    try:
        return find_registrar().seen_by_torch
    except PinError:
        return False
