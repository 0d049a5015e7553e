"""Notices a result that is written to a copy, or returned, and that the program cannot read."""

import ast
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import FrameType

import torch

from rankwise._torch.comm.replica_hooks import is_plain
from rankwise.sanitize.capture.calls import Call, show
from rankwise.sanitize.capture.outlet import Outlet
from rankwise.sanitize.guesses.call_sites import CallSite, users_call
from rankwise.sanitize.guesses.scopes import UNKNOWN, evaluate
from rankwise.sanitize.guesses.source import CallSource, Loop, Parameter, names_in
from rankwise.support.frames import Line

_CODE = "lost-result"
_OUTPUT_KEYWORDS = ("tensor", "output", "output_tensor", "tensor_list", "object_list")
_RETURNING = {"all_reduce", "broadcast", "reduce", "redistribute"}
_OBJECT_LISTS = {"broadcast_object_list", "recv_object_list"}
# `clone` is not here: whoever writes it knows that it makes a copy.
_MAY_COPY = {
    *("contiguous", "to", "cpu", "cuda", "type", "type_as", "reshape", "flatten", "ravel"),
    *("float", "double", "half", "bfloat16", "long", "int", "div", "mul", "sum", "mean"),
}
_VIEWS = {"detach", "view", "t", "transpose", "permute", "squeeze", "unsqueeze", "narrow"}
_SPLITS = {"chunk", "split", "tensor_split", "unbind"}
_JOINS = {"cat", "stack", "tensor", "as_tensor", "flatten"}
_Temporary = ast.Call | ast.BinOp | ast.Subscript | ast.List | ast.ListComp


@dataclass(frozen=True, slots=True)
class _Suspect:
    """An output that is lost unless it is a view of `made_from`."""

    made_from: ast.expr
    source: CallSource
    depth: int = 0
    is_object_list: bool = False
    in_batch: tuple[ast.expr, ...] = ()
    """All the buffers that a batch receives into. The output may be any of them."""


class LostResults:
    def __init__(self, outlet: Outlet) -> None:
        self._outlet = outlet
        self._suspects: dict[CallSite, _Suspect] = {}

    def check(self, call: Call, frames: Sequence[FrameType], writes: Sequence[torch.Tensor]) -> None:
        site = call.site
        if site not in self._suspects:
            self._study(call, frames)
        if (
            _CODE in site.done
            or not writes
            or (call.op == "reduce" and call.peer != self._outlet.reporter.rank)
        ):
            return
        suspect = self._suspects[site]
        frame = frames[site.user_depth + suspect.depth]
        buffers = suspect.in_batch or (suspect.made_from,)
        if suspect.is_object_list or all(
            _is_copy(writes, buffer, suspect.source, frame) for buffer in buffers
        ):
            original = ast.unparse(_root(suspect.made_from, suspect.source))
            message = f"{call.name} writes its result to a temporary copy, so {original} keeps its old value"
            hint = "keep the copy in a variable, and use it or copy it back afterwards."
            listed = (frame.f_code.co_filename, suspect.made_from.lineno) if suspect.in_batch else None
            self._warn(call, message, hint, show(writes[0]), listed)

    def _study(self, call: Call, frames: Sequence[FrameType]) -> None:
        site, source = call.site, call.site.source
        returns = site.entry in _RETURNING and site.part in ("functional collectives", "DTensor")
        if source is not None and returns and source.is_statement:
            message = (
                f"{site.entry} returns its result and leaves its argument as it was, but nothing keeps it"
            )
            self._warn(call, message, "assign the returned tensor.", "")
        suspect = None
        if source is not None and site.direct:
            if site.entry == "batch_isend_irecv":
                suspect = _suspect_in_batch(source)
            elif call.blocking or call.is_transfer or not _may_read_through_handle(source):
                suspect = _suspect(site, source, frames)
        if suspect is None:
            site.done.add(_CODE)
        else:
            self._suspects[site] = suspect

    def _warn(self, call: Call, message: str, hint: str, note: str, listed: Line | None = None) -> None:
        places = [(call.line, note), *((line, "(caller)") for line in call.origin.lines[1:2])]
        if listed not in (None, call.line):
            places.insert(0, (listed, "copied here"))
        if self._outlet.report(self._outlet.finding(_CODE, message, hint, places, "warning")):
            call.site.done.add(_CODE)


def _suspect(site: CallSite, source: CallSource, frames: Sequence[FrameType]) -> _Suspect | None:
    output = source.argument(0, *_OUTPUT_KEYWORDS)
    found = _Suspect(output, source) if isinstance(output, _Temporary) else None
    if isinstance(output, ast.Name):
        unread = _unread_variable(output.id, source)
        found = _passed_for(unread, site, frames) if isinstance(unread, Parameter) else unread
    if found is None or "object" not in site.entry:
        return found
    match found.made_from:
        case ast.List(elts=[ast.Name() | ast.Attribute(), *_]) if site.entry in _OBJECT_LISTS:
            return _Suspect(found.made_from, source, is_object_list=True)
    return None


def _passed_for(parameter: Parameter, site: CallSite, frames: Sequence[FrameType]) -> _Suspect | None:
    caller = users_call(frames, site.user_depth + 1)
    passed = None if caller is None else caller.argument_for(parameter)
    return _Suspect(passed, caller, depth=1) if caller and isinstance(passed, ast.expr) else None


def _may_read_through_handle(source: CallSource) -> bool:
    """A collective's handle holds its output, so a temporary is lost only if nobody asks the handle."""
    asks = any(
        isinstance(node, ast.Attribute) and node.attr in ("get_future", "result") for node in source.scope
    )
    hands_on = isinstance(source.enclosing[-1], ast.Lambda) or any(
        isinstance(node, ast.Return | ast.Yield) and node.value for node in source.scope
    )
    waits = any(isinstance(node, ast.Attribute) and node.attr == "wait" for node in source.scope)
    return asks or (hands_on and not waits)


def _suspect_in_batch(source: CallSource) -> _Suspect | None:
    """As in `P2POp(irecv, edge.contiguous(), peer)`."""
    buffers = _receive_buffers(source)
    calls = (node for node in buffers if isinstance(node, ast.Call))
    copy = next((node for node in calls if source.name_of(node.func) in _MAY_COPY), None)
    if copy is None or _rebound_before_the_call(buffers, source):
        return None
    return _Suspect(copy, source, in_batch=tuple(buffers))


def _receive_buffers(source: CallSource) -> list[ast.expr]:
    """Empty if they are not all known, or if the program reads one back from its `P2POp`."""
    buffers = []
    for node in source.scope:
        if isinstance(node, ast.Attribute) and node.attr == "tensor" and not source.is_torchs(node):
            return []
        if isinstance(node, ast.Call) and source.name_of(node.func) == "P2POp":
            listed = replace(source, call=node)
            op, buffer = listed.argument(0, "op"), listed.argument(1, "tensor")
            if op is None or buffer is None:
                return []
            if source.name_of(op) != "isend":
                buffers.append(buffer)
    return buffers


def _rebound_before_the_call(buffers: Sequence[ast.expr], source: CallSource) -> bool:
    """Variables are read when the batch starts, so they must still mean what they meant in its list."""
    names = {name for buffer in buffers for name in names_in(_root(buffer, source))}
    loops = (node for node in source.scope if isinstance(node, Loop) and node not in source.enclosing)
    lines = range(min(buffer.lineno for buffer in buffers), source.call.lineno + 1)
    stores = (node for name in names for node in source.mentions(name) if isinstance(node.ctx, ast.Store))
    return any(names & names_in(loop.target) for loop in loops) or any(
        node.lineno in lines for node in stores
    )


@functools.lru_cache(maxsize=256)
def _unread_variable(name: str, source: CallSource) -> _Suspect | Parameter | None:
    """As in `local = x.contiguous(); all_reduce(local); return x`. For a parameter, the caller decides."""
    assignment = source.binding(name, source.call.lineno)
    if not isinstance(assignment, ast.Assign) or isinstance(assignment.value, ast.BinOp):
        return None
    inside = {*ast.walk(assignment), *ast.walk(source.call)}
    uses = [node for node in source.mentions(name) if node not in inside and isinstance(node.ctx, ast.Load)]
    declared = any(isinstance(node, ast.Global | ast.Nonlocal) for node in source.scope)
    root = _root(assignment.value, source)
    origin = next((node.id for node in ast.walk(root) if isinstance(node, ast.Name)), "")
    made = source.binding(origin, assignment.lineno)
    if origin == name:
        is_read_later = declared or any(node.lineno >= assignment.lineno for node in uses)
        is_converted = isinstance(root, ast.Name) and root is not assignment.value
        return made if isinstance(made, Parameter) and is_converted and not is_read_later else None
    outlives = not isinstance(made, ast.Assign) or any(
        n.lineno > source.call.lineno for n in source.mentions(origin)
    )
    return _Suspect(assignment.value, source) if outlives and not uses and not declared else None


def _root(node: ast.expr, source: CallSource) -> ast.expr:
    """The variable that an expression converts, joins or scales."""
    match node:
        case ast.Call(func=function, args=[inner, *_]) if (
            source.is_torchs(function) and source.name_of(function) in _JOINS
        ):
            return _root(inner, source)
        case ast.Call(func=ast.Attribute(value=inner, attr=method)) if (
            method in _MAY_COPY or method in _VIEWS or method in _SPLITS
        ):
            return _root(inner, source)
        case ast.ListComp(elt=item, generators=[ast.comprehension(target=ast.Name(id=name), ifs=[]) as loop]):
            if isinstance(inner := _root(item, source), ast.Name) and inner.id == name:
                return _root(loop.iter, source)
        case ast.BinOp(left=inner) | ast.List(elts=[inner, *_]):
            return _root(inner, source)
    return node


def _is_copy(
    writes: Sequence[torch.Tensor], made_from: ast.expr, source: CallSource, frame: FrameType
) -> bool:
    root = _root(made_from, source)
    original = evaluate(root, frame)
    if (
        type(original) in (list, tuple)
        and isinstance(original, list | tuple)
        and original
        and root is not made_from
    ):
        original = original[0]
    if isinstance(original, torch.Tensor):
        plain = is_plain(original) and is_plain(writes[0])
        return plain and original.untyped_storage() is not writes[0].untyped_storage()
    is_wrapped_number = isinstance(made_from, ast.Call) and type(original) is float
    return original is not UNKNOWN and is_wrapped_number and not isinstance(root, ast.Constant)
