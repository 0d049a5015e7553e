"""Decides who can mend a missing wait: the user, or only a library."""

import ctypes
import os
from typing import NamedTuple

from msgspec.structs import replace

from rankwise.records.finding import Finding, left_to_library
from rankwise.support.frames import Owner, Route, is_in_package, module_of, owner_of
from rankwise.virtual.library import native

# These make a stream for their caller. Any other part of torch, such as FSDP, makes one for itself.
_MAKE_STREAMS_FOR_OTHERS = ("rankwise", "torch.cuda", "torch.xpu", "torch.accelerator")
_THREADED_GROUP = "torch.testing._internal.distributed.multi_threaded_pg"


class Access(NamedTuple):
    route: Route | None
    side_stream: tuple[int, int] | None
    """Its device and its number, if it is one that Python code asked for."""

    @property
    def file(self) -> str:
        """The innermost that is not torch's."""
        return "" if self.route is None else self.route.innermost[0]


def assign(finding: Finding, earlier: Access, later: Access) -> Finding:
    """The finding with who is responsible. What the user cannot mend is a warning."""
    file = _responsible_file(earlier, later)
    module = module_of(file)
    if not module or owner_of(file) is not Owner.LIBRARY:
        return replace(finding, responsible=module)
    return left_to_library(finding, module, can_be_own=module != _THREADED_GROUP)


def _responsible_file(earlier: Access, later: Access) -> str:
    """The installed file that should have waited. Empty wherever the user's code could have."""
    if file := _threaded_groups_file(earlier, later):
        return file
    makers = []
    for access in (earlier, later):
        if access.side_stream is None:
            continue
        # Whoever makes a stream must order it, unless the user's own code borrows it.
        maker = _maker_of(*access.side_stream)
        if not (_is_installed(maker) and _is_installed(access.file)):
            return ""
        makers.append(maker)
    if makers:
        return makers[0]
    # Within one call of a library, the user's code had no turn between the two accesses.
    is_one_call = earlier.route and later.route and earlier.route.line == later.route.line
    if is_one_call and _is_installed(earlier.file) and _is_installed(later.file):
        return earlier.file
    return ""


def _threaded_groups_file(*accesses: Access) -> str:
    """torch's group of threads copies between its ranks without waiting for their streams, such as FSDP's."""
    for access in accesses:
        if access.side_stream is not None and not module_of(_maker_of(*access.side_stream)):
            return ""
    return next((access.file for access in accesses if module_of(access.file) == _THREADED_GROUP), "")


def _is_installed(file: str) -> bool:
    module = module_of(file)
    return bool(module) and owner_of(file) is not Owner.MACHINERY and not is_in_package(module, "torch")


def _maker_of(device: int, stream: int) -> str:
    """The file that asked for the stream."""
    stack = ctypes.c_void_p()
    native().rankwise_stream_maker(device, stream, ctypes.byref(stack))
    frame = stack.value
    while frame:
        name, function, line = ctypes.c_char_p(), ctypes.c_char_p(), ctypes.c_int()
        frame = native().rankwise_read_frame(frame, *map(ctypes.byref, (name, function, line)))
        file = os.fsdecode(name.value or b"")
        if not any(is_in_package(module_of(file), package) for package in _MAKE_STREAMS_FOR_OTHERS):
            return file
    return ""
