"""Notices fake tensors, which have no memory to measure."""

import contextlib
import functools
import sys
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from rankwise._torch.patching import never_compiled, replace
from rankwise.support.frames import Owner, owner_of, walk

_entries = 0


def is_in_fake_mode() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def entries_by_user() -> int:
    """How often the user's own code has entered the mode since this was first called.

    torch enters it too, for DTensor and torch.compile, on its way to real work.
    """
    _count_entries()
    return _entries


@functools.cache
def _count_entries() -> None:
    def counts(original: Any) -> Any:
        @functools.wraps(original)
        def __enter__(mode: FakeTensorMode) -> Any:
            global _entries
            caller = next((path for path, _ in walk(sys._getframe(1)) if path != contextlib.__file__), "")
            _entries += owner_of(caller) is Owner.USER
            return original(mode)

        return never_compiled(__enter__)

    replace(FakeTensorMode, "__enter__", counts)
