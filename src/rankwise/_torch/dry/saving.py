"""Steps into torch's ways of writing a checkpoint."""

import functools
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any, Protocol

import torch

from rankwise._torch.patching import patch_on_import, replace, wrap_method


class SaveListener(Protocol):
    def path_to_write(self, path: str) -> str: ...

    def is_worth_writing(self, storage: torch.UntypedStorage) -> bool: ...

    def is_real(self, storage: torch.UntypedStorage) -> bool: ...

    def wrote_made_up(self, file: object, *, is_finished: bool) -> None:
        """`file` is a path, or whatever else `torch.save` was given."""

    def skipped(self, what: str) -> None: ...


class _Archive:
    """torch's writer of zip files, which leaves a hole for a storage that is not worth writing."""

    def __init__(self, opener: Any, file: object, listener: SaveListener) -> None:
        self._opener, self._file, self._listener = opener, file, listener
        self._is_made_up = False

    def __enter__(self) -> "_Archive":
        self._writer = self._opener.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._opener.__exit__(*error)
        if self._is_made_up:
            self._listener.wrote_made_up(self._file, is_finished=True)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._writer, name)

    def write_record(self, name: str, data: object, size: int) -> None:
        if isinstance(data, torch.UntypedStorage) and not (self._is_made_up or self._listener.is_real(data)):
            # Now as well as at the end, since the rank may be stopped in between.
            self._is_made_up = True
            self._listener.wrote_made_up(self._file, is_finished=False)
        if isinstance(data, torch.UntypedStorage) and not self._listener.is_worth_writing(data):
            self._writer.write_record_metadata(name, size)
        else:
            self._writer.write_record(name, data, size)


def _copy_to_host(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    """Into a tensor's memory, since a bare storage's keeps no mark of being made up."""
    if storage.device.type == "cpu":
        return storage
    copy = torch.empty(storage.nbytes(), dtype=torch.uint8, device="cpu").untyped_storage()
    copy.copy_(storage)
    return copy


def listen_to_saves(listener: SaveListener) -> None:
    def opens(original: Any) -> Any:
        def open_archive(file: Any) -> _Archive:
            if isinstance(file, str | os.PathLike):
                file = listener.path_to_write(os.fspath(file))
            return _Archive(original(file), file, listener)

        return open_archive

    def writes_natively(original: Any) -> Any:
        def write(self: object, *arguments: Any, **options: Any) -> Any:
            if arguments and isinstance(arguments[0], str):
                arguments = (listener.path_to_write(arguments[0]), *arguments[1:])
            return original(self, *arguments, **options)

        return write

    def skip(module: ModuleType, name: str, what: str, result: Callable[[], object]) -> None:
        def skipped(*_arguments: object, **_options: object) -> object:
            listener.skipped(what)
            return result()

        replace(module, name, lambda original: functools.wraps(original)(skipped))

    replace(torch.serialization, "_open_zipfile_writer", opens)
    replace(torch.UntypedStorage, "cpu", lambda _: _copy_to_host)
    # These serve torch.export, torch.package and torch.jit.
    wrap_method(torch._C.PyTorchFileWriter, "__init__", writes_natively)
    for owner in (torch._C.ScriptModule, torch._C.ScriptFunction):
        wrap_method(owner, "save", writes_natively)
    # Its ranks plan together which of them reads and writes what, and that needs them all.
    package = "torch.distributed.checkpoint"
    patch_on_import(
        f"{package}.state_dict_saver",
        lambda module: skip(module, "_save_state_dict", f"{package}.save", lambda: module.Metadata({})),
    )
    patch_on_import(
        f"{package}.state_dict_loader",
        lambda module: skip(module, "_load_state_dict", f"{package}.load", lambda: None),
    )
