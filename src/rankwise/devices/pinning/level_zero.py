"""Pinning on Intel GPUs, through the driver's extension for importing system memory."""

import ctypes
import functools
from collections.abc import Callable
from ctypes import CFUNCTYPE, byref, c_size_t, c_uint32, c_void_p
from typing import NamedTuple

LOADER = "libze_loader.so.1"
_INIT_GPU_ONLY = 1
_Import = CFUNCTYPE(c_uint32, c_void_p, c_void_p, c_size_t)
_Release = CFUNCTYPE(c_uint32, c_void_p, c_void_p)


class _Driver(NamedTuple):
    import_range: Callable[[int, int], int]
    release_range: Callable[[int], int]


class Drivers:
    """A machine with GPUs of two generations has two drivers, and a range is imported into each."""

    def __init__(self, drivers: list[_Driver]) -> None:
        self._drivers = drivers

    def register(self, address: int, size: int) -> None:
        for done, driver in enumerate(self._drivers):
            if status := driver.import_range(address, size):
                for earlier in self._drivers[:done]:
                    earlier.release_range(address)
                _check("zexDriverImportExternalPointer", status)

    def unregister(self, address: int) -> None:
        statuses = [driver.release_range(address) for driver in self._drivers]
        _check("zexDriverReleaseImportedPointer", max(statuses))


@functools.cache
def load() -> Drivers:
    library = ctypes.CDLL(LOADER)
    _check("zeInit", library.zeInit(_INIT_GPU_ONLY))
    count = c_uint32(0)
    _check("zeDriverGet", library.zeDriverGet(byref(count), None))
    handles = (c_void_p * count.value)()
    _check("zeDriverGet", library.zeDriverGet(byref(count), handles))
    drivers = [driver for handle in handles if (driver := _with_extension(library, c_void_p(handle)))]
    if not drivers:
        raise OSError("no Level Zero driver has zexDriverImportExternalPointer")
    return Drivers(drivers)


def _with_extension(library: ctypes.CDLL, handle: c_void_p) -> _Driver | None:
    functions = []
    for name, prototype in (
        (b"zexDriverImportExternalPointer", _Import),
        (b"zexDriverReleaseImportedPointer", _Release),
    ):
        function = c_void_p()
        if library.zeDriverGetExtensionFunctionAddress(handle, name, byref(function)) or not function.value:
            return None
        functions.append(functools.partial(prototype(function.value), handle))
    return _Driver(*functions)


def _check(call: str, status: int) -> None:
    if status:
        raise OSError(f"{call} returned {status:#x}")
