"""Reads the program's variables without running any of its code."""

import ast
import inspect
import sys
from types import FrameType

import torch

UNKNOWN = object()


def read_variable(frame: FrameType, name: str) -> object:
    variables = frame.f_locals
    value = variables[name] if name in variables else frame.f_globals.get(name, UNKNOWN)
    # Before Python 3.13 this is a snapshot kept by the frame, which would keep every local tensor alive.
    # Three references are the frame's, ours and the argument's: more mean that someone is using it.
    is_snapshot = type(variables) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_snapshot and sys.getrefcount(variables) <= 3 and frame.f_trace is None:
        variables.clear()
    return value


def evaluate(node: ast.expr, frame: FrameType) -> object:
    """The value of a name, or of attributes and items of one. Indexing a tensor gives that tensor."""
    match node:
        case ast.Name():
            return read_variable(frame, node.id)
        case ast.Constant():
            return node.value
        case ast.Attribute():
            return _attribute(evaluate(node.value, frame), node.attr)
        case ast.Subscript():
            whole = evaluate(node.value, frame)
            return whole if isinstance(whole, torch.Tensor) else _item(whole, evaluate(node.slice, frame))
    return UNKNOWN


def _attribute(owner: object, name: str) -> object:
    if isinstance(owner, torch.Tensor):
        if name == "grad":
            return owner.grad if owner.is_leaf else UNKNOWN
        if name in ("data", "T", "mT"):
            return owner
    if isinstance(owner, torch.nn.Module):
        for members in ("_parameters", "_buffers", "_modules"):
            if name in vars(owner).get(members, ()):
                return vars(owner)[members][name]
    value = inspect.getattr_static(owner, name, UNKNOWN)
    return UNKNOWN if hasattr(type(value), "__get__") else value


def _item(whole: object, key: object) -> object:
    if isinstance(whole, dict) and isinstance(key, str | int):
        return dict.get(whole, key, UNKNOWN)
    if type(whole) in (list, tuple) and isinstance(whole, list | tuple) and isinstance(key, int):
        return whole[key] if -len(whole) <= key < len(whole) else UNKNOWN
    return UNKNOWN
