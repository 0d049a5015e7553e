"""Host storages: pinning helpers, sharing, and what torch does when it sends them to another process."""

import importlib
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from multiprocessing.reduction import ForkingPickler
from types import ModuleType
from typing import Any

import torch

_MOVES = ("_share_fd_cpu_", "_share_filename_cpu_")

Reducer = Callable[[Any], Any]


def torch_pin_helper(module: ModuleType) -> tuple[Callable[[int, int], None], Callable[[int], None]] | None:
    """The calls that pin and unpin a range, if this device module ships them."""
    try:
        helper = importlib.import_module(f"{module.__name__}._pin_memory_utils")
        return helper.pin_memory, helper.unpin_memory
    except (ImportError, AttributeError):
        return None


def bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def fix_size(storage: torch.UntypedStorage) -> None:
    """Make a resize raise, where it would free the memory. Only the NumPy bridge sets that flag."""
    bytes_of(storage).numpy()


def guard_moves(
    storage: torch.UntypedStorage, guard: Callable[[torch.UntypedStorage], AbstractContextManager[None]]
) -> None:
    """Enter `guard` while torch moves the storage to shared memory, which frees its old range."""
    reference = weakref.ref(storage)

    def guarded(name: str) -> Callable[[], Any]:
        def move() -> Any:
            moved = reference()
            assert moved is not None
            if name == _MOVES[0] and _has_descriptor(moved):  # It stays where it is.
                return getattr(type(moved), name)(moved)
            with guard(moved):
                return getattr(type(moved), name)(moved)

        return move

    vars(storage).update({name: guarded(name) for name in _MOVES})


def _has_descriptor(storage: Any) -> bool:
    try:
        return bool(storage._get_shared_fd() >= 0)
    except RuntimeError:
        return False


def unguard_moves(storage: torch.UntypedStorage) -> None:
    for name in _MOVES:
        vars(storage).pop(name, None)


def _yes() -> bool:
    return True


def mark_shared(storages: Iterable[torch.UntypedStorage]) -> None:
    """Torch knows only of shared memory that it mapped itself, at one descriptor for each storage.

    A storage keeps its Python object for as long as it lives, so the answer can be put there.
    """
    for storage in storages:
        storage.is_shared = _yes  # type: ignore[method-assign]


def send_with(kind: type, reducer: Reducer) -> None:
    """Try `reducer` before torch's own when a `kind` goes to another process. It returns None to decline."""
    importlib.import_module("torch.multiprocessing")
    usual: Reducer = ForkingPickler._extra_reducers[kind]  # type: ignore[attr-defined]
    ForkingPickler.register(kind, lambda value: reducer(value) or usual(value))


def torch_stager(*, pin_memory: bool, share_memory: bool) -> Any:
    """The stager inside torch's `DefaultStager`."""
    from torch.distributed.checkpoint._state_dict_stager import StateDictStager

    return StateDictStager(pin_memory=pin_memory, share_memory=share_memory)
