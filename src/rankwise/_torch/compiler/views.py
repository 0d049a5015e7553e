"""Follows views through a graph, for what a kernel's loops do not show."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Node, map_arg

_aten = torch.ops.aten
_VIEW_OF_SCATTER = {
    _aten.slice_scatter.default: _aten.slice.Tensor,
    _aten.select_scatter.default: _aten.select.int,
}


class View(NamedTuple):
    """In elements, from the address that the kernel is given. Each number may be a symbolic expression."""

    sizes: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any


def is_whole(view: View, buffer: Any) -> bool:
    """Whether the buffer itself can stand for the view, which saves making one. No may mean unknown."""
    length = _length_without_gaps(view.sizes, view.strides)
    if length is None or view.offset != 0:
        return False
    return length == _length_without_gaps(buffer.get_size(), buffer.get_stride())


def _length_without_gaps(sizes: Sequence[Any], strides: Sequence[Any]) -> int | None:
    if not all(isinstance(number, int | sympy.Integer) for number in (*sizes, *strides)) or 0 in sizes:
        return None
    length = 1
    for stride, size in sorted(zip(strides, sizes, strict=True)):
        if stride != 0 and size != 1:
            if stride != length:
                return None
            length *= int(size)
    return length


def is_view(node: Node) -> bool:
    if isinstance(node.target, torch._ops.OpOverload):
        return bool(node.target.is_view)
    return getattr(node.target, "__name__", "") == "getitem"


def bases_of(node: Node) -> list[Node]:
    """The node, what it is a view of, and so on."""
    bases = [node]
    while is_view(bases[-1]):
        bases.append(bases[-1].all_input_nodes[0])
    return bases


def view_given(source: Node) -> View | None:
    """`source` is an input of the graph, or a view of one."""
    while source.target is _aten.reshape.default:  # Its value may be a copy.
        source = source.all_input_nodes[0]
    return _within(bases_of(source)[-1].meta.get("val"), source.meta.get("val"))


def changed_by(copy: Node) -> list[tuple[View, Node]] | None:
    """The slices that the program assigned, each with its value. None unless that is all that `copy` does.

    Inductor may assign to a slice of an input by writing the whole input, the rest with its old values.
    """
    if copy.target is not _aten.copy_.default or len(copy.all_input_nodes) != 2:
        return None
    target, value = copy.all_input_nodes
    whole = target.meta.get("val")
    if target.op != "placeholder" or not isinstance(whole, torch.Tensor):
        return None
    places = {target: whole}  # Where in the input each version of it, or view of a version, belongs.
    changes = []
    for node in _views_and_scatters_behind(value):
        base, *rest = node.args
        if base not in places or not isinstance(base, Node):
            continue
        if node.target not in _VIEW_OF_SCATTER:
            places[node] = _apply(node.target, places[base], rest)
            continue
        source: Any = rest.pop(0)
        places[node] = places[base]
        view = _within(whole, _apply(_VIEW_OF_SCATTER[node.target], places[base], rest))
        if view is None:
            return None
        if _within(whole, places.get(source)) != view:
            changes.append((view, source))
    return changes if _within(whole, places.get(value)) == _within(whole, whole) else None


def _views_and_scatters_behind(value: Node) -> list[Node]:
    found, pending = set(), [value]
    while pending:
        node = pending.pop()
        if node not in found and not node.kwargs and (is_view(node) or node.target in _VIEW_OF_SCATTER):
            found.add(node)
            pending += node.all_input_nodes
    return sorted(found)


def _apply(operator: Any, base: Any, arguments: list[Any]) -> Any:
    return operator(base, *map_arg(arguments, lambda node: node.meta["val"]))


def _within(whole: object, part: object) -> View | None:
    if not isinstance(part, torch.Tensor) or not isinstance(whole, torch.Tensor):
        return None
    if part.dtype != whole.dtype or part.untyped_storage() is not whole.untyped_storage():
        return None
    sizes, strides = tuple(map(_symbolic, part.shape)), tuple(map(_symbolic, part.stride()))
    return View(sizes, strides, _symbolic(part.storage_offset()) - _symbolic(whole.storage_offset()))


def _symbolic(number: int | torch.SymInt) -> Any:
    return number.node.expr if isinstance(number, torch.SymInt) else sympy.Integer(number)
