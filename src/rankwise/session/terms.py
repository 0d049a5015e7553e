"""The folder through which an overseer and the processes that it watches find each other."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from rankwise.devices.profile import visible_gpus
from rankwise.instruments.scope import Scope

_LOOK_EVERY_SECONDS = 0.01


class Terms(msgspec.Struct, frozen=True):
    """What a watched process is to do."""

    scope: Scope
    """Its size is the number of devices that must be there."""
    run_id: str = ""
    store_port: int = 0
    """These two are the job's, for a process that descends from a rank and has inherited its variables."""
    real_gpus: str | None = msgspec.field(default_factory=visible_gpus)
    """As the overseer sees them. A launcher beneath it that names others means virtual ones."""


def write_terms(folder: Path, terms: Terms) -> None:
    draft = folder / "terms.draft"
    draft.write_bytes(msgspec.json.encode(terms))
    (folder / "terms").unlink(missing_ok=True)  # ext4 goes to the disk for a file that replaces another.
    draft.replace(folder / "terms")


def read_terms(folder: Path) -> Terms | None:
    """Waits while the overseer is choosing the device. None if its run has ended."""
    while folder.is_dir():
        with contextlib.suppress(FileNotFoundError):
            return msgspec.json.decode((folder / "terms").read_bytes(), type=Terms)
        time.sleep(_LOOK_EVERY_SECONDS)
    return None


@contextlib.contextmanager
def socket_address(folder: Path) -> Iterator[str]:
    """By way of a descriptor, since an address has room for only about 100 characters."""
    descriptor = os.open(folder, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}/socket"
    finally:
        os.close(descriptor)
