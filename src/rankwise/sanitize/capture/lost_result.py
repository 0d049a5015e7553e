"""Notices a result that is written to a copy, or returned, and that the program cannot read."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from types import FrameType

import torch

from rankwise._torch.replica_hooks import is_plain
from rankwise.sanitize.capture.calls import Call, show
from rankwise.sanitize.capture.outlet import Outlet
from rankwise.sanitize.capture.scopes import UNKNOWN, evaluate
from rankwise.sanitize.capture.sites import Site
from rankwise.sanitize.capture.source import CallSource, Parameter, callee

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
_JOINS = {"cat", "stack", "tensor", "as_tensor", "flatten"}


@dataclass(frozen=True, slots=True)
class _Suspect:
    """An output that is lost unless it is a view of `made_from`."""

    made_from: ast.expr
    depth: int = 0
    is_object_list: bool = False


class LostResults:
    def __init__(self, outlet: Outlet) -> None:
        self._outlet = outlet
        self._suspects: dict[Site, _Suspect] = {}

    def check(self, call: Call, frames: Sequence[FrameType], writes: Sequence[torch.Tensor]) -> None:
        site = call.site
        if site not in self._suspects:
            self._study(call)
        if _CODE in site.done or not writes or (call.op == "reduce" and call.peer != self._outlet.probe.rank):
            return
        suspect = self._suspects[site]
        frame = frames[site.user_depth + suspect.depth]
        if suspect.is_object_list or _is_copy(writes, suspect.made_from, frame):
            original = ast.unparse(_root(suspect.made_from))
            message = f"{call.name} writes its result to a temporary copy, so {original} keeps its old value"
            hint = "keep the copy in a variable, and use it or copy it back afterwards."
            self._warn(call, message, hint, show(writes[0]))

    def _study(self, call: Call) -> None:
        site = call.site
        source = site.sources[0] if site.sources else None
        returns = site.entry in _RETURNING and site.part in ("functional collectives", "DTensor")
        if source is not None and returns and source.is_statement:
            message = (
                f"{site.entry} returns its result and leaves its argument as it was, but nothing keeps it"
            )
            self._warn(call, message, "assign the returned tensor.", "")
        suspect = _suspect(site) if source is not None and site.direct and call.blocking else None
        if suspect is None:
            site.done.add(_CODE)
        else:
            self._suspects[site] = suspect

    def _warn(self, call: Call, message: str, hint: str, note: str) -> None:
        places = [(call.line, note), *((line, "(caller)") for line in call.origin.lines[1:2])]
        if self._outlet.report(self._outlet.finding(_CODE, message, hint, places, "warning")):
            call.site.done.add(_CODE)


def _suspect(site: Site) -> _Suspect | None:
    source = site.sources[0]
    output = source.argument(0, *_OUTPUT_KEYWORDS) if source else None
    if source is None or output is None:
        return None
    found = _Suspect(output) if isinstance(output, ast.Call | ast.BinOp | ast.Subscript | ast.List) else None
    if isinstance(output, ast.Name):
        found = _unread_variable(output.id, source, site.sources[1] if len(site.sources) > 1 else None)
    if found is None or "object" not in site.entry:
        return found
    match found.made_from:
        case ast.List(elts=[ast.Name() | ast.Attribute(), *_]) if site.entry in _OBJECT_LISTS:
            return _Suspect(found.made_from, is_object_list=True)
    return None


def _unread_variable(name: str, source: CallSource, caller: CallSource | None) -> _Suspect | None:
    """As in `local = x.contiguous(); all_reduce(local); return x`."""
    assignment = source.binding(name, source.call.lineno)
    if not isinstance(assignment, ast.Assign) or isinstance(assignment.value, ast.BinOp):
        return None
    inside = {*ast.walk(assignment), *ast.walk(source.call)}
    uses = [node for node in source.mentions(name) if node not in inside and isinstance(node.ctx, ast.Load)]
    declared = any(isinstance(node, ast.Global | ast.Nonlocal) for node in ast.walk(source.enclosing[-1]))
    root = _root(assignment.value)
    origin = next((node.id for node in ast.walk(root) if isinstance(node, ast.Name)), "")
    made = source.binding(origin, assignment.lineno)
    if origin == name:
        if (
            declared
            or any(node.lineno >= assignment.lineno for node in uses)
            or not isinstance(made, Parameter)
        ):
            return None
        passed = caller.argument(made.position, made.name) if caller and isinstance(root, ast.Name) else None
        return (
            _Suspect(passed, 1) if passed is not None and not isinstance(assignment.value, ast.Name) else None
        )
    outlives = not isinstance(made, ast.Assign) or any(
        n.lineno > source.call.lineno for n in source.mentions(origin)
    )
    return _Suspect(assignment.value) if outlives and not uses and not declared else None


def _root(node: ast.expr) -> ast.expr:
    """The variable that an expression converts, joins or scales."""
    match node:
        case ast.Call(func=ast.Attribute(value=ast.Name(id="torch")), args=[inner, *_]) if (
            callee(node) in _JOINS
        ):
            return _root(inner)
        case ast.Call(func=ast.Attribute(value=inner, attr=method)) if (
            method in _MAY_COPY or method in _VIEWS
        ):
            return _root(inner)
        case ast.BinOp(left=inner) | ast.List(elts=[inner, *_]):
            return _root(inner)
    return node


def _is_copy(writes: Sequence[torch.Tensor], made_from: ast.expr, frame: FrameType) -> bool:
    root = _root(made_from)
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
