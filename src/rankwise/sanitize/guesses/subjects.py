"""Works out what the program calls the data of a call, such as the key under which a dict holds it.

Two calls can fit each other in every way and still carry different things. Only such names tell them apart.
"""

import ast
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from types import CodeType, FrameType

from msgspec.structs import replace

from rankwise._torch.comm.decorators import is_decorator_frame
from rankwise.records.comm import Origin
from rankwise.sanitize.guesses.scopes import evaluate, read_variable
from rankwise.sanitize.guesses.source import CallSource, Loop, Parameter, find_call, names_in
from rankwise.support.frames import Owner, owner_of

_MAY_TAKE_AN_OUTPUT = ("all_gather", "reduce_scatter", "all_to_all")
_OUTPUT_NAMES = ("out", "tensor_list", "object_list")
_IN_PLACE = ("all_reduce", "reduce", "broadcast")
_TRANSFERS = ("send", "recv", "isend", "irecv")
_DATA_KEYWORDS = ("tensor", "input", "input_tensor", "input_list", "obj")
_CONVERSIONS = {"tensor", "as_tensor", "stack", "cat", "list", "tuple", "float", "int"}
_KEEPING_ORDER = {"to", "float", "double", "detach", "clone", "contiguous", "cpu", "cuda"}
_REORDERINGS = {"sorted", "list", "tuple", "reversed"}
_LONGEST = 80
_MOST_VALUES = 256


@dataclass(slots=True)
class Subject:
    """`depth` is the frame in which its variables are read, counted from the innermost."""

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

    def read(self, origin: Origin, frames: Sequence[FrameType]) -> Origin:
        """The origin, with what the data is called in this turn of the program's loop."""
        frame = frames[self.depth]
        if self.packed_from:
            if keys := _keys_of(evaluate(self.packed_from, frame)):
                return replace(origin, subject=", ".join(map(repr, keys)), subject_kind="keys", keys=keys)
        elif isinstance(key := self._key(frame), str):
            return replace(origin, subject=repr(key[:_LONGEST]), subject_kind="key")
        elif type(key) is int and self.numbered:
            return replace(origin, subject=f"item {key}", subject_kind="index")
        return replace(origin, subject="", subject_kind="")

    def _key(self, frame: FrameType) -> object:
        if self.value_of is None:
            return read_variable(frame, self.key) if self.key else None
        table, value = evaluate(self.value_of[0], frame), read_variable(frame, self.value_of[1])
        if not isinstance(table, dict) or len(table) > _MOST_VALUES:
            return None
        keys = [name for name, item in dict.items(table) if item is value]
        return keys[0] if len(keys) == 1 else None


def _keys_of(table: object) -> tuple[str, ...]:
    if not isinstance(table, dict | list | tuple | set) or not 1 < len(table) <= _MOST_VALUES:
        return ()
    keys = tuple(key[:_LONGEST] for key in table if isinstance(key, str))
    return keys if len(keys) == len(table) else ()


def subject_of(frames: Sequence[FrameType], caller: int, entry: CodeType) -> Subject:
    """Follows the data back through conversions, assignments and the arguments of callers, also libraries'.

    `frames[caller]` called `entry`, a function of torch's.
    """
    api = entry.co_name
    subject = Subject(numbered=api in _IN_PLACE)
    wanted: Parameter | None = None
    for depth in range(caller, len(frames)):
        if is_decorator_frame(frames[depth]):
            continue
        owner = owner_of(frames[depth].f_code.co_filename)
        source = None if owner is Owner.MACHINERY else find_call(frames[depth])
        data = None if source is None else _data_of(source, wanted, entry)
        if isinstance(data, Parameter):
            wanted = data
            continue
        if source is None or data is None:
            break
        subject.depth = depth
        subject.text = _text_of(data)
        wanted = _follow(data, source, source.call.lineno, subject)
        if subject.key and api in _TRANSFERS and _steers_the_call(subject.key, data, source):
            subject.key = None
        if api not in _IN_PLACE:
            subject.packed_from = None
        if subject.key and owner is Owner.LIBRARY:
            subject.numbered = False  # A library's numbers are as often those of buffers that it rotates.
        if wanted is None or subject.varies:
            break
    return subject


def _data_of(source: CallSource, wanted: Parameter | None, entry: CodeType) -> ast.expr | Parameter | None:
    if wanted is not None:
        return source.argument_for(wanted)
    takes_output = entry.co_name.startswith(_MAY_TAKE_AN_OUTPUT) and entry.co_varnames[0].startswith(
        _OUTPUT_NAMES
    )
    position = 1 if takes_output else 0
    return source.argument(position, *_DATA_KEYWORDS) or source.argument_for(Parameter("tensor", position))


@functools.lru_cache(maxsize=256)
def _text_of(data: ast.expr) -> str:
    return ast.unparse(data)[:_LONGEST] if _is_name(data) else ""


def _is_name(node: ast.expr) -> bool:
    match node:
        case ast.Attribute(value=inner) | ast.Subscript(value=inner, slice=ast.Constant()):
            return _is_name(inner)
    return isinstance(node, ast.Name)


def _steers_the_call(key: str, data: ast.expr, source: CallSource) -> bool:
    """As in `send(edges[side], neighbours[side])`, where the two ends rightly use different keys."""
    others = [*source.call.args, *(keyword.value for keyword in source.call.keywords)]
    return any(key in names_in(other) for other in others if other is not data)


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
        case ast.Call(args=[inner, *_]) if source.name_of(node.func) in _CONVERSIONS:
            subject.numbered = False
            return _follow(inner, source, before, subject)
        case ast.Call(func=ast.Attribute(value=inner)) | ast.BinOp(left=inner):
            subject.numbered = False
            parameter = _follow(inner, source, before, subject)
            if isinstance(node, ast.Call) and source.name_of(node.func) not in _KEEPING_ORDER:
                subject.packed_from = None
            return parameter
    return None


def _walked(items: ast.expr) -> ast.expr:
    match items:
        case ast.Call(func=ast.Attribute(value=table, attr="items" | "keys" | "values")):
            return table
    return items


def _follow_assignment(
    name: str, assignment: ast.Assign, source: CallSource, subject: Subject
) -> Parameter | None:
    match assignment.value:
        # As in `data = move_to_device(data, device)`: the same thing in another form.
        case ast.Call(func=ast.Name() as function, args=[ast.Name(id=converted), *_]) if converted == name:
            parameter = _follow_name(name, source, assignment.lineno, subject)
            if source.name_of(function) not in _CONVERSIONS:
                subject.packed_from = None
            return parameter
    return _follow(assignment.value, source, assignment.lineno, subject)


def _follow_name(name: str, source: CallSource, before: int, subject: Subject) -> Parameter | None:
    binding = source.binding(name, before)
    if isinstance(binding, ast.Assign):
        subject.numbered = False
        return _follow_assignment(name, binding, source, subject)
    if binding is None or isinstance(binding, Parameter):
        return binding
    items = binding.iter
    while isinstance(items, ast.Call) and source.name_of(items.func) in _REORDERINGS and items.args:
        items = items.args[0]
    match binding.target, items:
        case ast.Tuple(elts=[ast.Name(id=key), ast.Name(id=value)]), ast.Call() if value == name:
            if source.name_of(items.func) == "items" or source.name_of(items.func).startswith("named_"):
                subject.key = key
        case ast.Name(), ast.Call(func=ast.Attribute(value=table, attr="values")):
            subject.value_of = table, name
        case ast.Name(), ast.Call(func=ast.Attribute(value=module, attr="parameters")):
            subject.among = module
    return None
