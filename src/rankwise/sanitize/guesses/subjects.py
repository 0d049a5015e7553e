"""Works out what the program calls the data of a call, such as the key under which a dict holds it.

Two calls can fit each other in every way and still carry different things. Only such names tell them apart.
"""

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from types import FrameType

from rankwise.records.comm import SubjectKind
from rankwise.sanitize.guesses.scopes import evaluate, read_variable
from rankwise.sanitize.guesses.source import CallSource, Loop, Parameter, callee, names_in

_OUTPUT_FIRST = ("all_gather", "reduce_scatter", "all_to_all")
_IN_PLACE = ("all_reduce", "reduce", "broadcast")
_DATA_KEYWORDS = ("tensor", "input", "input_tensor", "input_list", "obj")
_CONVERSIONS = {"tensor", "as_tensor", "stack", "cat", "list", "tuple", "float", "int"}
_KEEPING_ORDER = {"to", "float", "double", "detach", "clone", "contiguous", "cpu", "cuda"}
_REORDERINGS = {"sorted", "list", "tuple", "reversed"}
_LONGEST = 80
_MOST_VALUES = 256


@dataclass(slots=True)
class Subject:
    """`depth` counts frames outward from the user's line."""

    text: str = ""
    depth: int = 0
    key: str | None = None
    """The variable that holds the data's key."""
    numbered: bool = False
    """Whether a number will do as that key. Only for data that is changed in place, never for a sample."""
    value_of: tuple[ast.expr, str] | None = None
    """A dict, and the variable that holds one of its values."""
    gradient_of: ast.expr | None = None
    among: ast.expr | None = None
    """The module whose parameters a loop walks."""
    packed_from: ast.expr | None = None
    """A dict or a list of keys, in whose order several values were packed into the tensor."""

    @property
    def varies(self) -> bool:
        return bool(self.key or self.value_of or self.gradient_of or self.packed_from)

    def read(self, frames: Sequence[FrameType]) -> tuple[str, SubjectKind]:
        if self.packed_from:
            return _keys_of(evaluate(self.packed_from, frames[self.depth]))
        key = read_variable(frames[self.depth], self.key) if self.key else None
        if self.value_of:
            table, value = (
                evaluate(self.value_of[0], frames[self.depth]),
                read_variable(frames[self.depth], self.value_of[1]),
            )
            if isinstance(table, dict) and len(table) <= _MOST_VALUES:
                keys = [name for name, item in dict.items(table) if item is value]
                key = keys[0] if len(keys) == 1 else None
        if isinstance(key, str):
            return repr(key[:_LONGEST]), "key"
        if type(key) is int and self.numbered:
            return f"item {key}", "index"
        return "", ""


def _keys_of(table: object) -> tuple[str, SubjectKind]:
    if not isinstance(table, dict | list | tuple | set) or not 1 < len(table) <= _MOST_VALUES:
        return "", ""
    keys = [repr(key[:_LONGEST]) for key in table if isinstance(key, str)]
    return (", ".join(keys), "keys") if len(keys) == len(table) else ("", "")


def subject_of(sources: Sequence[CallSource | None], api: str) -> Subject:
    """Follows the data argument back through conversions, assignments and the callers' arguments."""
    subject = Subject(numbered=api in _IN_PLACE)
    wanted: Parameter | None = None
    for depth, source in enumerate(sources):
        if source is None:
            break
        if wanted is None:
            data = source.argument(int(api.startswith(_OUTPUT_FIRST)), *_DATA_KEYWORDS)
        else:
            data = source.argument(wanted.position, wanted.name)
        if data is None:
            break
        subject.depth = depth
        subject.text = ast.unparse(data)[:_LONGEST] if _is_name(data) else ""
        wanted = _follow(data, source, source.call.lineno, subject)
        if depth == 0 and subject.key and _steers_the_call(subject.key, data, source):
            subject.key = None
        if api not in _IN_PLACE:
            subject.packed_from = None
        if wanted is None or subject.varies:
            break
    return subject


def _is_name(node: ast.expr) -> bool:
    match node:
        case ast.Attribute(value=inner) | ast.Subscript(value=inner, slice=ast.Constant()):
            return _is_name(inner)
    return isinstance(node, ast.Name)


def _steers_the_call(key: str, data: ast.expr, source: CallSource) -> bool:
    """As in `send(edges[side], neighbours[side])`, where the two ends rightly use different keys."""
    others = [*source.call.args, *(keyword.value for keyword in source.call.keywords)]
    transfers = callee(source.call) in ("send", "recv", "isend", "irecv")
    return transfers and any(key in names_in(other) for other in others if other is not data)


def _follow(node: ast.expr, source: CallSource, before: int, subject: Subject) -> Parameter | None:
    """Fills in `subject`, or returns the parameter through which the data came."""
    match node:
        case ast.Name(id=name):
            return _follow_name(name, source, before, subject)
        case (
            ast.Subscript(slice=ast.Name(id=key))
            | ast.Call(func=ast.Name(id="getattr"), args=[_, ast.Name(id=key), *_])
            | ast.Call(func=ast.Attribute(attr="get" | "pop"), args=[ast.Name(id=key), *_])
        ) if isinstance(source.binding(key, before), Loop | Parameter):
            subject.key = key
        case ast.Call(func=ast.Attribute(value=table, attr="values")):
            subject.packed_from = table
        case ast.ListComp(generators=[loop]) if not loop.ifs:
            subject.packed_from = _walked(loop.iter)
        case ast.Attribute(value=inner, attr="grad"):
            subject.gradient_of = inner
            _follow(inner, source, before, subject)
        case ast.Attribute(value=inner) | ast.Subscript(value=inner) | ast.List(elts=[inner]):
            return _follow(inner, source, before, subject)
        case ast.Call(args=[inner, *_]) if callee(node) in _CONVERSIONS:
            subject.numbered = False
            return _follow(inner, source, before, subject)
        case ast.Call(func=ast.Attribute(value=inner)) | ast.BinOp(left=inner):
            subject.numbered = False
            parameter = _follow(inner, source, before, subject)
            if isinstance(node, ast.Call) and callee(node) not in _KEEPING_ORDER:
                subject.packed_from = None
            return parameter
    return None


def _walked(items: ast.expr) -> ast.expr:
    match items:
        case ast.Call(func=ast.Attribute(value=table, attr="items" | "keys" | "values")):
            return table
    return items


def _follow_name(name: str, source: CallSource, before: int, subject: Subject) -> Parameter | None:
    binding = source.binding(name, before)
    if isinstance(binding, ast.Assign):
        subject.numbered = False
        return _follow(binding.value, source, binding.lineno, subject)
    if binding is None or isinstance(binding, Parameter):
        return binding
    items = binding.iter
    while isinstance(items, ast.Call) and callee(items) in _REORDERINGS and items.args:
        items = items.args[0]
    match binding.target, items:
        case ast.Tuple(elts=[ast.Name(id=key), ast.Name(id=value)]), ast.Call() if value == name:
            if callee(items) == "items" or callee(items).startswith("named_"):
                subject.key = key
        case ast.Name(), ast.Call(func=ast.Attribute(value=table, attr="values")):
            subject.value_of = table, name
        case ast.Name(), ast.Call(func=ast.Attribute(value=module, attr="parameters")):
            subject.among = module
    return None
