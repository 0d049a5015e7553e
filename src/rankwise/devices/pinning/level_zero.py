"""Intel's Level Zero drivers: pinning through their extension for system memory, and counting their GPUs.

Run as a script, it prints that count. It imports only the standard library, so that this is quick.
"""

import ctypes
import functools
from collections.abc import Callable
from ctypes import CFUNCTYPE, byref, c_size_t, c_uint32, c_void_p
from typing import NamedTuple

LOADER = "libze_loader.so.1"
_INIT_GPU_ONLY = 1
_HANDLE_OF_DRIVER = 0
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


def use_loader(path: str) -> None:
    """For `virtual-xpu`, whose library stands in for the loader."""
    global LOADER
    LOADER = path
    load.cache_clear()


@functools.cache
def load() -> Drivers:
    library = ctypes.CDLL(LOADER)
    drivers = [driver for handle in _start(library) if (driver := _with_extension(library, handle))]
    if not drivers:
        raise OSError("no Level Zero driver has zexDriverImportExternalPointer")
    return Drivers(drivers)


def count_gpus() -> int:
    """Starts the drivers, after which this process is unsafe to fork."""
    library = ctypes.CDLL(LOADER)
    total = 0
    for handle in _start(library):
        count = c_uint32(0)
        _check("zeDeviceGet", library.zeDeviceGet(handle, byref(count), None))
        total += count.value
    return total


def _start(library: ctypes.CDLL) -> list[c_void_p]:
    """The loader's handle for each driver."""
    _check("zeInit", library.zeInit(_INIT_GPU_ONLY))
    count = c_uint32(0)
    _check("zeDriverGet", library.zeDriverGet(byref(count), None))
    handles = (c_void_p * count.value)()
    _check("zeDriverGet", library.zeDriverGet(byref(count), handles))
    return [c_void_p(handle) for handle in handles]


def _with_extension(library: ctypes.CDLL, handle: c_void_p) -> _Driver | None:
    own_handle = _translated(library, handle)
    functions = []
    for name, prototype in (
        (b"zexDriverImportExternalPointer", _Import),
        (b"zexDriverReleaseImportedPointer", _Release),
    ):
        function = c_void_p()
        if library.zeDriverGetExtensionFunctionAddress(handle, name, byref(function)) or not function.value:
            return None
        functions.append(functools.partial(prototype(function.value), own_handle))
    return _Driver(*functions)


def _translated(library: ctypes.CDLL, handle: c_void_p) -> c_void_p:
    """An extension is called past the loader, so it needs the driver's own handle and not the loader's."""
    own_handle = c_void_p()
    status = library.zelLoaderTranslateHandle(_HANDLE_OF_DRIVER, handle, byref(own_handle))
    _check("zelLoaderTranslateHandle", status)
    return own_handle


def _check(call: str, status: int) -> None:
    if status:
        raise OSError(f"{call} returned {status:#x}")


if __name__ == "__main__":
    print(count_gpus())
