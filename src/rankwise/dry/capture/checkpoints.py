"""Writes checkpoints with holes where tensors have no values, and notes them for removal after the run."""

import functools
import io
import json
import os
import struct
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch

from rankwise._torch.dry.saving import listen_to_saves
from rankwise.dry.capture.files import FileGuard
from rankwise.support.importing import when_imported
from rankwise.virtual import dry

_HEADER_LENGTH = struct.Struct("<Q")


class Checkpoints:
    """Implements `SaveListener`."""

    def __init__(self, guard: FileGuard) -> None:
        self.left_out: dict[str, None] = {}
        self._guard = guard

    def install(self) -> None:
        listen_to_saves(self)
        when_imported("safetensors.torch", self._patch_safetensors)

    def path_to_write(self, path: str) -> str:
        return self._guard.path_to_write(path)

    def is_worth_writing(self, storage: torch.UntypedStorage) -> bool:
        return not dry.is_hollow(storage)

    def is_real(self, storage: torch.UntypedStorage) -> bool:
        return dry.is_real(storage)

    def wrote_made_up(self, file: object, *, is_finished: bool) -> None:
        if (path := _path_of(file)) is not None:
            self._guard.note_made_up(path)
        elif is_finished and isinstance(file, io.BytesIO):
            self._guard.note_made_up_size(file.tell())

    def skipped(self, what: str) -> None:
        self.left_out[what] = None

    def _patch_safetensors(self, module: ModuleType) -> None:
        """It writes from native code, which the guard does not see."""
        original = module.save_file

        @functools.wraps(original)
        def save_file(tensors: Mapping[str, torch.Tensor], filename: Any, metadata: Any = None) -> None:
            path = self.path_to_write(os.fspath(filename))
            if all(dry.is_real(tensor.untyped_storage()) for tensor in tensors.values()):
                original(tensors, path, metadata)
                return
            self._guard.note_made_up(path)
            empty = {
                name: torch.empty(0, dtype=tensor.dtype, device="cpu") for name, tensor in tensors.items()
            }
            _write_hollow_safetensors(path, module.save(empty, metadata), tensors)

        vars(module)["save_file"] = save_file


def _path_of(file: object) -> str | None:
    if isinstance(file, str):
        return file
    try:
        return os.readlink(f"/proc/self/fd/{file.fileno()}")  # type: ignore[attr-defined]
    except (AttributeError, OSError):
        return None


def _write_hollow_safetensors(
    path: str, of_empty_tensors: bytes, tensors: Mapping[str, torch.Tensor]
) -> None:
    header, end = json.loads(of_empty_tensors[_HEADER_LENGTH.size :]), 0
    for name, entry in header.items():
        if name in tensors:
            start, end = end, end + tensors[name].nbytes
            entry.update(shape=list(tensors[name].shape), data_offsets=[start, end])
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % _HEADER_LENGTH.size)
    with open(path, "wb") as file:
        file.write(_HEADER_LENGTH.pack(len(text)) + text)
        file.truncate(file.tell() + end)
