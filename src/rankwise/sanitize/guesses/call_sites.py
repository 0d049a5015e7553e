"""Where a call came from. All that can be known from the stack alone is worked out once for each stack."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType

import torch
from msgspec.structs import replace

from rankwise._torch.comm.replica_hooks import is_sharded_module_frame
from rankwise.records.comm import Origin
from rankwise.sanitize.collectives import PICKLING_FUNCTIONS
from rankwise.sanitize.guesses.source import CallSource, find_call
from rankwise.sanitize.guesses.subjects import Subject, subject_of
from rankwise.support.frames import Owner, owner_of, route_of, with_origins

MODEL_AVERAGING = "model averaging"

_USER = Owner.USER  # Looking up an enum's member is slow enough to show in every call.
_MOST_USER_FRAMES = 3
_MOST_SITES = 4096
_TORCH = os.path.join(os.path.dirname(torch.__file__), "")
_C10D = "c10d"
_PARTS = (
    ("distributed/distributed_c10d.py", _C10D),
    ("distributed/c10d_logger.py", ""),
    ("distributed/_functional_collectives", "functional collectives"),
    ("distributed/nn/", "functional collectives"),
    ("distributed/fsdp/", "FSDP"),
    ("distributed/tensor/", "DTensor"),
    ("distributed/checkpoint/", "DCP"),
    ("distributed/pipelining/", "pipelining"),
    ("distributed/device_mesh.py", "DeviceMesh"),
    ("nn/parallel/", "DDP"),
    ("distributed/algorithms/ddp_comm_hooks/", "DDP"),
    ("distributed/algorithms/model_averaging/", MODEL_AVERAGING),
    ("distributed/", "torch"),
    ("nn/", "torch"),
    ("autograd/", "backward"),
)
_UNNAMED_PARTS = (_C10D, "torch", "functional collectives")


@dataclass(slots=True, eq=False)
class CallSite:
    origin: Origin
    entry: str
    """The function of torch's that the program called."""
    part: str
    """The part of torch that the program called."""
    direct: bool
    """The program made the call itself, so the handle and the buffers are its own business."""
    user_depth: int
    module_depth: int | None
    """Indices into the frames that `CallSites.find` returns."""
    source: CallSource | None
    """The user's call of torch. None if a library made the call."""
    subject: Subject
    codes: list[CodeType]
    """Kept so that their ids, which are in the key of this site, are not used again."""
    moves_objects: bool
    """The call is one of those that a function such as `all_gather_object` makes."""
    is_complete: bool
    """`origin` has its API and its subject, whatever the call and the program's variables are."""
    done: set[str] = field(default_factory=set)
    """The checks that have nothing more to learn here."""


class CallSites:
    def __init__(self) -> None:
        self._known: dict[tuple[int, ...], CallSite] = {}

    def find(self, frame: FrameType | None) -> tuple[CallSite, list[FrameType]]:
        """The site, and the frames from the innermost to the last that matters."""
        frames: list[FrameType] = []
        key: list[int] = []
        users = 0
        while frame is not None:
            code = frame.f_code
            if owner_of(code.co_filename) is _USER:
                users += 1
            elif users and not code.co_filename.startswith(_TORCH):
                break
            frames.append(frame)
            key += (id(code), frame.f_lasti)
            frame = frame.f_back if users < _MOST_USER_FRAMES else None
        site = self._known.get(tuple(key))
        if site is None:
            if len(self._known) >= _MOST_SITES:
                self._known.clear()
            site = self._known[tuple(key)] = _study(frames)
        return site, frames


@functools.lru_cache(maxsize=1024)
def _part_of(filename: str) -> str:
    """Empty for our own frames and for plumbing such as the dispatcher's."""
    inner = filename.removeprefix(_TORCH)
    return next((part for prefix, part in _PARTS if inner != filename and inner.startswith(prefix)), "")


def _study(frames: list[FrameType]) -> CallSite:
    codes = [frame.f_code for frame in frames]
    owners = [owner_of(code.co_filename) for code in codes]
    caller = 0
    while caller < len(frames) and owners[caller] is Owner.MACHINERY:
        caller += 1
    through = [(part, code) for code in codes[:caller] if (part := _part_of(code.co_filename))]
    part, entry = (through[-1][0], through[-1][1].co_name) if through else ("", "")
    direct = caller < len(frames) and all(part == _C10D for part, _ in through)

    subject = Subject()
    if entry and (direct or part == "functional collectives"):
        subject = subject_of(frames, caller, through[-1][1])
    source = None
    if entry and (direct or part in ("functional collectives", "DTensor")):
        source = users_call(frames, caller)
    origin = _origin(frames, _api(through), subject)
    user_depth = owners.index(Owner.USER) if Owner.USER in owners else caller
    modules = (depth for depth, frame in enumerate(frames[:caller]) if is_sharded_module_frame(frame))
    module_depth = next(modules, None)
    moves_objects = any(code.co_name in PICKLING_FUNCTIONS for code in codes)
    is_complete = not subject.varies and module_depth is None and not origin.api.startswith("(")
    return CallSite(
        origin,
        entry,
        part,
        direct,
        user_depth,
        module_depth,
        source,
        subject,
        codes,
        moves_objects,
        is_complete,
    )


def _origin(frames: list[FrameType], api: str, subject: Subject) -> Origin:
    lines = list(with_origins((frame.f_code.co_filename, frame.f_lineno) for frame in frames))
    origin = Origin(api=api, subject=subject.text, subject_kind="text" if subject.text else "")
    route = route_of(lines)
    if route is None:
        return origin
    users = tuple(line for line in lines if owner_of(line[0]) is Owner.USER)
    return replace(origin, lines=users or (route.line,), library_lines=route.library_lines)


def _api(through: list[tuple[str, CodeType]]) -> str:
    """Such as `recv`, `all_gather_into_tensor (FSDP)`, or `(DDP)` for a call made in C++."""
    functions = [code.co_name for part, code in through if part == _C10D and not code.co_name.startswith("_")]
    named = [part for part, _ in through if part not in _UNNAMED_PARTS]
    return " ".join([*functions[-1:], *(f"({part})" for part in named[:1])])


def users_call(frames: Sequence[FrameType], depth: int) -> CallSource | None:
    """The call that a frame is making, if there is such a frame and it is the user's."""
    is_users = depth < len(frames) and owner_of(frames[depth].f_code.co_filename) is Owner.USER
    return find_call(frames[depth]) if is_users else None
