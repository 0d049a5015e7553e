"""An assertion that two implementations agree bit for bit, which depends on the device's kernels."""

import re
from collections.abc import Iterator

import libcst as cst

from rankwise.lint.flags import Context, Flag
from rankwise.lint.syntax.tree import Node, Tree, dotted, last_name, walk


def check(context: Context) -> Iterator[Flag]:
    tree = context.tree
    if not re.search("cuda|accelerator", tree.text):
        return
    assertions: list[Node] = [each.test for each in tree.all(cst.Assert)]
    assertions += [call for call in tree.all(cst.Call) if last_name(call.func) == "assertTrue"]
    for node in (node for assertion in assertions for node in walk(assertion)):
        makers = [_module_class(tree, side) for side in _compared(tree, node)]
        if len(set(makers)) == 2 and all(makers):
            message = f"the results of `{makers[0]}` and `{makers[1]}` must agree bit for bit"
            hint = "Another device's kernels may round differently. Use torch.testing.assert_close()."
            yield Flag("exact-comparison", node, message, hint, severity="warning")


def _compared(tree: Tree, node: Node) -> list[Node]:
    if not isinstance(node, cst.Call):
        return []
    if tree.qualified(node.func) in ("torch.eq", "torch.equal"):
        return [given.value for given in node.args[:2]]
    if isinstance(node.func, cst.Attribute) and node.func.attr.value == "all":
        inner = node.func.value
        if isinstance(inner, cst.Comparison) and isinstance(inner.comparisons[0].operator, cst.Equal):
            return [inner.left, inner.comparisons[0].comparator]
    return []


def _module_class(tree: Tree, result: Node) -> str:
    """`Linear`, for the `y` of `layer = Linear(...).to(device); y = layer(x)`."""
    call = tree.value(result) or result
    made = tree.value(call.func) if isinstance(call, cst.Call) else None
    while isinstance(made, cst.Call) and isinstance(made.func, cst.Attribute) and not dotted(made.func):
        made = made.func.value
    name = last_name(made.func) if isinstance(made, cst.Call) else ""
    return name if name[:1].isupper() else ""
