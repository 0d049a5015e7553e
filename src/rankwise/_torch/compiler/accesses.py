"""Works out which bytes a fused kernel touches, and which of the program's operators asked for each."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import sympy
import torch
from torch._inductor.dependencies import MemoryDep
from torch._inductor.virtualized import V
from torch.fx import Node

from rankwise._torch.compiler.origins import latest_with_lines, lines_of


class View(NamedTuple):
    """In elements, from the address that the kernel is given. Each number may be a symbolic expression."""

    sizes: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any


class Access(NamedTuple):
    buffer: str
    """Its variable in the generated code."""
    view: View | None
    """None if the elements are picked by indices or under a mask."""
    writes: bool
    operator: Node | None


def accesses_of(steps: list[Any], arguments: Any) -> list[Access]:
    """`steps` are the scheduler's nodes in the kernel, and `arguments` its `KernelArgs`."""
    given = set(arguments.cpp_argdefs()[1])
    found = []
    for step in steps:
        masked = _masked_buffers(step)
        origins = sorted(step.node.get_origins())
        last = latest_with_lines(origins) or step.node.get_origin_node()
        for writes, uses in ((False, step.read_writes.reads), (True, step.read_writes.writes)):
            for use in uses:
                name = V.graph.scheduler.mutation_real_name.get(use.name, use.name)
                buffer = _variable_of(name, arguments)
                if not isinstance(use, MemoryDep) or buffer not in given or _is_on_host(name):
                    continue
                if writes and not _is_stored(use.name, name, arguments):
                    continue
                reader = None if writes else _reader_of(name, origins)
                view = None if use.name in masked or name in masked else _view_of(use)
                found.append(Access(buffer, view, writes, reader or last))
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


def _is_stored(name: str, real_name: str, arguments: Any) -> bool:
    return name not in V.graph.removed_buffers or real_name in arguments.inplace_buffers


def _is_on_host(name: str) -> bool:
    buffer = V.graph.try_get_buffer(name)
    return buffer is not None and getattr(buffer.get_device(), "type", "") == "cpu"


def _masked_buffers(step: Any) -> set[str]:
    """Their index runs over the whole loop, but is used only for a part of it, as in `cat`."""
    nodes = (node for block in step._body.subblocks.values() for node in block.graph.nodes)
    return {node.args[1] for node in nodes if node.target in ("load", "store")}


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
        if stride.free_symbols.intersection(use.var_names):
            return None
        if stride.is_negative:
            offset, stride = offset + stride * (size - 1), -stride
        sizes.append(size)
        strides.append(stride)
    if sympy.expand(rest) != 0:
        return None
    return View(tuple(sizes), tuple(strides), offset)


def _reader_of(name: str, origins: list[Node]) -> Node | None:
    """The first of the fused operators that takes this buffer, or a view of it."""
    buffer: Any = None if name in V.graph.graph_inputs else V.graph.try_get_buffer(name)
    makers = set() if buffer is None else {buffer.get_origin_node(), max(buffer.get_origins(), default=None)}
    for node in origins:
        if _is_view(node) or node in makers or not lines_of(node):
            continue
        if any(source in makers or source.name == name for source in _sources_of(node)):
            return node
    return None


def _sources_of(node: Node) -> Iterator[Node]:
    for source in node.all_input_nodes:
        yield source
        if _is_view(source):
            yield from _sources_of(source)


def _is_view(node: Node) -> bool:
    if isinstance(node.target, torch._ops.OpOverload):
        return bool(node.target.is_view)
    return getattr(node.target, "__name__", "") == "getitem"
