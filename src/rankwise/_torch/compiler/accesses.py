"""Works out which bytes a fused kernel touches, and which of the program's operators asked for each."""

from collections.abc import Callable
from typing import Any, NamedTuple

import sympy
import torch
from torch._inductor.dependencies import MemoryDep
from torch._inductor.virtualized import V
from torch.fx import Node

from rankwise._torch.compiler.origins import latest_with_lines, lines_of
from rankwise._torch.compiler.views import View, bases_of, changed_by, is_view, view_given

_aten = torch.ops.aten
_PICKING = (_aten.index, _aten.index_select, _aten.gather, _aten.take, _aten.embedding)


class Access(NamedTuple):
    buffer: str
    """Its variable in the generated code."""
    view: View | None
    """None if it is not known which elements are touched, as when indices pick them."""
    writes: bool
    operator: Node | None


def accesses_of(steps: list[Any], arguments: Any, counts: Callable[[Any], bool]) -> list[Access]:
    """`steps` are the scheduler's nodes in the kernel, and `arguments` its `KernelArgs`.

    `counts` is asked about each buffer.
    """
    given = set(arguments.cpp_argdefs()[1])
    found = []
    for step in steps:
        for writes, uses in ((False, step.read_writes.reads), (True, step.read_writes.writes)):
            for use in uses:
                name = V.graph.scheduler.mutation_real_name.get(use.name, use.name)
                buffer = _variable_of(name, arguments)
                if (
                    not isinstance(use, MemoryDep)
                    or buffer not in given
                    or not counts(V.graph.get_buffer(name))
                ):
                    continue
                if not writes:
                    found += _reads(step, use, name, buffer)
                elif use.name not in V.graph.removed_buffers or name in arguments.inplace_buffers:
                    found += _writes(step, use, buffer)
    return list(dict.fromkeys(found))


def operator_name(node: Node | None) -> str:
    """As eager code would call it, although the compiler may have taken it apart."""
    operator = None if node is None else node.meta.get("original_aten") or node.target
    if isinstance(operator, torch._ops.OpOverload):
        return str(operator.overloadpacket.__name__)
    return "a compiled kernel"


def _variable_of(name: str, arguments: Any) -> str:
    """A buffer that is overwritten in place goes by the name of its last contents."""
    names = getattr(arguments.inplace_buffers.get(name), "other_names", [name])
    return str(names[-1])


def _shown(step: Any, *preferred: Node) -> Node | None:
    """The first of these whose line is known, or else the step's last operator."""
    operators = [node for node in step.node.get_origins() if not is_view(node)]
    known = next(filter(lines_of, preferred), None) or latest_with_lines(operators)
    return known or max(operators, default=None)


def _reads(step: Any, use: MemoryDep, name: str, buffer: str) -> list[Access]:
    readers = _readers_of(name, step)
    view = None if {name, use.name} & _masked_buffers(step) else _view_of(use)
    if view is None and readers and name in V.graph.graph_inputs and not _is_picked(use, step):
        # The loop does not show which elements it takes, but the graph has the views that eager code would.
        return [Access(buffer, view_given(source), False, _shown(step, reader)) for reader, source in readers]
    return [Access(buffer, view, False, _shown(step, *(reader for reader, _ in readers)))]


def _is_picked(use: MemoryDep, step: Any) -> bool:
    """By the program's indices. Those that Inductor works out itself, as for `interpolate`, cover it all."""
    operators = (getattr(node.target, "overloadpacket", None) for node in step.node.get_origins())
    return use.is_indirect() and any(operator in _PICKING for operator in operators)


def _writes(step: Any, use: MemoryDep, buffer: str) -> list[Access]:
    last = max(step.node.get_origins(), default=None)
    changes = None if last is None else changed_by(last)
    if changes is None:
        return [Access(buffer, _view_of(use), True, _shown(step))]
    # Writing the old value back harms no reader, but undoes another stream's write. So it counts as a read.
    written = [Access(buffer, view, True, _shown(step, value)) for view, value in changes]
    return [*written, Access(buffer, _view_of(use), False, _shown(step))]


def _masked_buffers(step: Any) -> set[str]:
    """Their index runs over the whole loop, but is used only for a part of it, as in `cat`."""
    nodes = (node for block in step._body.subblocks.values() for node in block.graph.nodes)
    return {node.args[1] for node in nodes if node.target == "load"}


def _view_of(use: MemoryDep) -> View | None:
    """None unless the index is a sum of the loops' variables, each times a stride."""
    if use.is_indirect():
        return None
    index = sympy.expand(use.index)
    offset = index.subs(dict.fromkeys(use.var_names, 0))
    sizes, strides = [], []
    rest = index - offset
    for variable, size in zip(use.var_names, use.size, strict=True):
        stride = index.coeff(variable)
        rest -= stride * variable
        if stride.is_negative:
            offset, stride = offset + stride * (size - 1), -stride
        if stride.free_symbols.intersection(use.var_names) or not _is_never_negative(stride):
            return None
        sizes.append(size)
        strides.append(stride)
    if sympy.expand(rest) != 0:
        return None
    return View(tuple(sizes), tuple(strides), offset)


def _is_never_negative(number: Any) -> bool:
    return bool(number.is_nonnegative or V.graph.sizevars.statically_known_geq(number, 0))


def _readers_of(name: str, step: Any) -> list[tuple[Node, Node]]:
    """The fused operators that take this buffer or a view of it, in order, each with what it takes."""
    buffer: Any = None if name in V.graph.graph_inputs else V.graph.try_get_buffer(name)
    makers = set() if buffer is None else {buffer.get_origin_node(), max(buffer.get_origins(), default=None)}
    readers = []
    for node in sorted(step.node.get_origins()):
        if is_view(node) or node in makers:
            continue
        for source in node.all_input_nodes:
            if any(base in makers or V.graph.qualify_name(base.name) == name for base in bases_of(source)):
                readers.append((node, source))
    return readers
