"""Completes a site's origin with what differs from call to call."""

import sys
import traceback
from collections.abc import Sequence
from types import FrameType

import torch
from msgspec.structs import replace

from rankwise._torch.comm.replica_hooks import sharded_module_name
from rankwise.records.comm import Origin
from rankwise.records.finding import short_path
from rankwise.sanitize.capture.parameter_names import ParameterNames
from rankwise.sanitize.capture.threads import Threads, ThreadState
from rankwise.sanitize.guesses.call_sites import CallSite
from rankwise.sanitize.guesses.scopes import evaluate, read_variable
from rankwise.support.frames import raising_line

_LONGEST_ERROR = 300


class Origins:
    def __init__(self, threads: Threads, names: ParameterNames) -> None:
        self._threads = threads
        self._names = names

    def origin(self, op: str, site: CallSite, frames: Sequence[FrameType], thread: ThreadState) -> Origin:
        origin = site.origin if site.is_complete else self._completed(op, site, frames)
        if thread.name:
            origin = replace(origin, thread=thread.name)
        if not origin.lines and (line := self._threads.borrowed_line()):
            origin = replace(origin, lines=(line,))
        if (error := sys.exc_info()[1]) is not None:
            origin = replace(origin, handling=_summary(error))
        return origin

    def _completed(self, op: str, site: CallSite, frames: Sequence[FrameType]) -> Origin:
        origin = site.origin
        if site.subject.varies:
            origin = site.subject.read(origin, frames)
            if not origin.subject and (parameter := self.parameter(site, frames)) is not None:
                origin = self._with_gradient(origin, parameter, site, frames)
        elif site.module_depth is not None:
            module = sharded_module_name(read_variable(frames[site.module_depth], "self"))
            origin = replace(origin, subject=module, subject_kind="module")
        if origin.api.startswith("("):
            origin = replace(origin, api=f"{op} {origin.api}")
        return origin

    def _with_gradient(
        self, origin: Origin, parameter: torch.Tensor, site: CallSite, frames: Sequence[FrameType]
    ) -> Origin:
        module = site.subject.among and evaluate(site.subject.among, frames[site.subject.depth])
        if isinstance(module, torch.nn.Module) and (path := self._names.path_in(module, parameter)):
            return replace(origin, subject=f"the gradient of {path}", subject_kind="parameter")
        if name := self._names.name(parameter):
            # Ranks may rightly wrap one model in different ways, so only the order of such names counts.
            return replace(origin, subject=f"the gradient of {name}", subject_kind="index")
        return origin

    def parameter(self, site: CallSite, frames: Sequence[FrameType]) -> torch.Tensor | None:
        """The parameter whose gradient the call is given."""
        subject = site.subject
        found = subject.gradient_of and evaluate(subject.gradient_of, frames[subject.depth])
        return found if isinstance(found, torch.nn.Parameter) else None


def _summary(error: BaseException) -> str:
    line = raising_line(error)
    if line is None:
        return ""
    first_line = next(iter(traceback.format_exception_only(error)[0].splitlines()), "")
    return f"{first_line[:_LONGEST_ERROR]} (raised at {short_path(line[0])}:{line[1]})"
