"""Completes a site's origin with what differs from call to call."""

import itertools
import sys
import traceback
import weakref
from collections.abc import Sequence
from types import FrameType

import torch
from msgspec.structs import replace

from rankwise._torch.comm.replica_hooks import sharded_module_name
from rankwise.records.comm import Origin, SubjectKind
from rankwise.records.finding import short_path
from rankwise.sanitize.capture.threads import Threads, ThreadState
from rankwise.sanitize.guesses.call_sites import CallSite
from rankwise.sanitize.guesses.scopes import evaluate, read_variable
from rankwise.support.frames import raising_line

_LONGEST_ERROR = 300


class Origins:
    def __init__(self, threads: Threads) -> None:
        self._threads = threads
        # By id, since `swap_tensors` refuses a parameter that has a weak reference.
        self._parameter_names: dict[int, str] = {}
        self._paths: weakref.WeakKeyDictionary[torch.nn.Module, dict[int, str]] = weakref.WeakKeyDictionary()
        self._numbers = itertools.count()

    def name_parameter(self, module: torch.nn.Module, name: str, parameter: torch.Tensor | None) -> None:
        """Ranks build their models alike, so the order of registration names a parameter on all of them."""
        if not torch.compiler.is_compiling():
            self._paths.clear()
            self._parameter_names[id(parameter)] = f"{type(module).__name__}.{name} #{next(self._numbers)}"

    def origin(self, op: str, site: CallSite, frames: Sequence[FrameType], thread: ThreadState) -> Origin:
        origin = site.origin
        if site.subject.varies:
            subject, kind = site.subject.read(frames[site.user_depth :])
            if not subject and (parameter := self.parameter(site, frames)) is not None:
                subject, kind = self._gradient(parameter, site, frames)
            origin = replace(origin, subject=subject, subject_kind=kind)
        elif site.module_depth is not None:
            module = sharded_module_name(read_variable(frames[site.module_depth], "self"))
            origin = replace(origin, subject=module, subject_kind="module")
        if origin.api.startswith("("):
            origin = replace(origin, api=f"{op} {origin.api}")
        if thread.name:
            origin = replace(origin, thread=thread.name)
        if not origin.lines and (line := self._threads.borrowed_line()):
            origin = replace(origin, lines=(line,))
        if (error := sys.exc_info()[1]) is not None:
            origin = replace(origin, handling=_summary(error))
        return origin

    def _gradient(
        self, parameter: torch.Tensor, site: CallSite, frames: Sequence[FrameType]
    ) -> tuple[str, SubjectKind]:
        module = site.subject.among and evaluate(
            site.subject.among, frames[site.user_depth + site.subject.depth]
        )
        if isinstance(module, torch.nn.Module):
            if module not in self._paths:
                self._paths[module] = {id(held): path for path, held in module.named_parameters()}
            if path := self._paths[module].get(id(parameter)):
                return f"the gradient of {path}", "parameter"
        name = self._parameter_names.get(id(parameter))
        return (f"the gradient of {name}", "index") if name else ("", "")

    def parameter(self, site: CallSite, frames: Sequence[FrameType]) -> torch.Tensor | None:
        """The parameter whose gradient the call is given."""
        subject = site.subject
        found = subject.gradient_of and evaluate(subject.gradient_of, frames[site.user_depth + subject.depth])
        return found if isinstance(found, torch.nn.Parameter) else None


def _summary(error: BaseException) -> str:
    line = raising_line(error)
    if line is None:
        return ""
    first_line = next(iter(traceback.format_exception_only(error)[0].splitlines()), "")
    return f"{first_line[:_LONGEST_ERROR]} (raised at {short_path(line[0])}:{line[1]})"
