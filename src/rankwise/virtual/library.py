"""Builds and loads the native part, and declares its C interface."""

import ctypes
import dataclasses
import functools
from collections.abc import Collection
from pathlib import Path

import torch

from rankwise._native.build import BuildError, build
from rankwise._torch.device.operator_table import device_checked_operators
from rankwise.devices.profile import Profile

_NATIVE = Path(__file__).parent / "native"
_PARTS = ("core", "operators", "attention", "dry", "distributed")
_OPTIMISATION = ("-O1", "-fvisibility-inlines-hidden", "-fno-plt")

OwnerOfFile = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p)
FaultHandler = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int)
DeviceUseObserver = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_int)
OutOfMemoryObserver = ctypes.CFUNCTYPE(None, ctypes.c_int, *[ctypes.c_size_t] * 3)

# Functions that take only `int`s, pointers to ctypes objects or callbacks need no declaration.
_ARGUMENTS = {
    "rankwise_check_storage_read": [ctypes.c_void_p],
    "rankwise_configure": [ctypes.c_int, ctypes.c_size_t],
    "rankwise_contents_at": [ctypes.c_void_p],
    "rankwise_host_register": [ctypes.c_size_t, ctypes.c_size_t],
    "rankwise_host_unregister": [ctypes.c_size_t],
    "rankwise_read_frame": [ctypes.c_void_p] * 4,
    "rankwise_record_history": [ctypes.c_size_t, ctypes.c_int, ctypes.c_int],
    "rankwise_seed_all": [ctypes.c_uint64],
    "rankwise_withhold": [ctypes.c_int, ctypes.c_size_t],
}

_loaded: ctypes.CDLL | None = None


@functools.cache
def build_library() -> Path:
    """One library serves every profile."""
    if not (torch.distributed.is_available() and torch.distributed.is_gloo_available()):
        raise BuildError("the virtual device needs a build of torch that has torch.distributed and gloo")
    flags = [
        *_OPTIMISATION,
        "-DAT_PER_OPERATOR_HEADERS",
        f"-DRANKWISE_HAS_GATHER_SINGLE={int(_backend_declares('gather_single'))}",
        f"-DRANKWISE_HAS_EPHEMERAL_TIMEOUT={int(_backend_declares('addEphemeralTimeout'))}",
    ]
    return build("virtual device", [_NATIVE / part for part in _PARTS], flags, _NATIVE / "abridged")


def load(profile: Profile) -> ctypes.CDLL:
    global _loaded
    path = build_library()
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise BuildError(
            f"cannot load the virtual device ({error}); delete that file to rebuild it"
        ) from error
    for name, arguments in _ARGUMENTS.items():
        getattr(library, name).argtypes = arguments
    library.rankwise_snapshot.restype = library.rankwise_read_frame.restype = ctypes.c_void_p
    library.rankwise_made_up_reads.restype = ctypes.c_void_p
    library.rankwise_finish_backlog.restype = ctypes.c_char_p
    _hand_over(profile, library)
    checked = device_checked_operators()
    library.rankwise_set_device_checked_operators(_c_strings(checked), len(checked))
    _loaded = library
    return library


def is_loaded() -> bool:
    return _loaded is not None


def native() -> ctypes.CDLL:
    if _loaded is None:
        raise RuntimeError("the virtual device is not installed; call rankwise.virtual.install() first")
    return _loaded


def _hand_over(profile: Profile, library: ctypes.CDLL) -> None:
    """Each field goes as a list of strings, which native/core/profile.h reads."""
    for field, value in dataclasses.asdict(profile).items():
        values = value if isinstance(value, tuple | frozenset) else [value]
        library.rankwise_set_profile_field(field.encode(), _c_strings(values), len(values))


def _c_strings(values: Collection[object]) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * len(values))(*(str(each).encode() for each in values))


def _backend_declares(method: str) -> bool:
    header = Path(torch.__file__).parent / "include/torch/csrc/distributed/c10d/Backend.hpp"
    return header.is_file() and f" {method}(".encode() in header.read_bytes()
