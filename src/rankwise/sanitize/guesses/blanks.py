"""Recognises a tensor that the program made without values, to load into later."""

import ast
from types import FrameType

from rankwise.sanitize.guesses.source import CallSource, Parameter, find_call, names_in
from rankwise.support.frames import Owner, owner_of

_MAKE_BLANKS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}


def is_given_a_blank(frame: FrameType | None, keyword: str) -> bool:
    """Whether the first argument of the program's running call comes from `torch.empty` or its like."""
    while frame is not None and owner_of(frame.f_code.co_filename) is Owner.MACHINERY:
        frame = frame.f_back
    return _is_blank_argument(frame, Parameter(keyword, 0))


def _is_blank_argument(frame: FrameType | None, parameter: Parameter) -> bool:
    source = None if frame is None else find_call(frame)
    argument = None if source is None else source.argument_for(parameter)
    if frame is None or source is None or not isinstance(argument, ast.expr):
        return False
    return _is_blank(argument, source, source.call.lineno, frame)


def _is_blank(node: ast.expr, source: CallSource, before: int, frame: FrameType) -> bool:
    match node:
        case ast.Call() if source.name_of(node.func) in _MAKE_BLANKS:
            return True
        case ast.Call(func=ast.Attribute(attr=method)) if method.endswith("_"):
            return False  # It fills the tensor.
        case ast.Call(func=ast.Attribute(value=inner)) | ast.Subscript(value=inner):
            return _is_blank(inner, source, before, frame)
        case ast.ListComp(elt=inner) | ast.DictComp(value=inner) | ast.List(elts=[inner, *_]):
            return _is_blank(inner, source, before, frame)
        case ast.IfExp():
            return any(_is_blank(branch, source, before, frame) for branch in (node.body, node.orelse))
        case ast.Name(id=name):
            binding = source.binding(name, before)
            if isinstance(binding, ast.Assign):
                return _is_blank(binding.value, source, binding.lineno, frame)
            if isinstance(binding, Parameter):
                return _is_blank_argument(frame.f_back, binding)
            if binding is not None and binding.target.lineno <= before and name not in names_in(binding.iter):
                return _is_blank(binding.iter, source, binding.target.lineno, frame)
    return False
