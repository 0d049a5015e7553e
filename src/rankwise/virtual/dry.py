"""Switches this process's virtual device to a dry run, and asks it what it has made up."""

import ctypes
import os
import struct
from pathlib import Path

import torch

from rankwise._torch.dry import kernels, peers, sharding
from rankwise.records.dry import MadeUpRead
from rankwise.virtual.library import native

# As in native/dry/contents.*.
_READ = struct.Struct("PPqq")
_REAL, _MADE_UP, _HOLLOW = range(3)
_MOST_BYTES_WITH_VALUES = 64 * 2**20


def start(post_folder: Path) -> None:
    """Before any group is made. There is no way back."""
    native().rankwise_start_dry_run()
    native().rankwise_register_absent_peers(os.fsencode(post_folder))
    peers.replace_gloo(torch.ops.rankwise_virtual.add_absent_peers_to_group)
    kernels.prefer_flash_attention()
    kernels.judge_with(_is_worth_running)
    sharding.search_arguments_once()


def _is_worth_running(tensors: list[torch.Tensor], is_written: list[bool] | None) -> bool:
    if is_written is None:
        return bool(torch.ops.rankwise_virtual.settle_unknown_kernel(tensors))
    return bool(torch.ops.rankwise_virtual.settle_compiled_kernel(tensors, is_written))


def _contents_of(storage: torch.UntypedStorage) -> int:
    if storage.nbytes() > _MOST_BYTES_WITH_VALUES:
        return _HOLLOW
    return int(native().rankwise_contents_at(storage.data_ptr()))


def is_real(storage: torch.UntypedStorage) -> bool:
    return _contents_of(storage) == _REAL


def is_hollow(storage: torch.UntypedStorage) -> bool:
    return _contents_of(storage) == _HOLLOW


def made_up_reads() -> list[MadeUpRead]:
    count = ctypes.c_size_t()
    table = native().rankwise_made_up_reads(ctypes.byref(count))
    reads = []
    for what, path, line, times in _READ.iter_unpack(ctypes.string_at(table, count.value * _READ.size)):
        reads.append(
            MadeUpRead(os.fsdecode(ctypes.string_at(path)), line, ctypes.string_at(what).decode(), times)
        )
    return reads


def communicator_count() -> int:
    """Those with more than one member that have been used."""
    return int(native().rankwise_count_dry_communicators())


def finish_queued_calls() -> None:
    native().rankwise_finish_backlog()
