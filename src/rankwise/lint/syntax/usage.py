"""Follows a value to where it is used, to tell a device or a backend from a word that looks like one."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import libcst as cst

from rankwise.lint.syntax.tree import MAX_HOPS, Node, Tree, argument, dotted, last_name, string

_PASSES_THROUGH = frozenset({"format", "str", "list", "tuple", "set", "sorted"})
_COLLECTS = frozenset({"append", "add", "extend", "insert"})
_MAPS_DEVICES = ("map_location", "device_map")
_DEFAULTS = frozenset({"get", "getenv", "pop", "setdefault", "getattr"})


class Purpose(NamedTuple):
    names: re.Pattern[str]
    """Variables, parameters, keywords and keys that hold such a value."""
    positions: Mapping[str, int]
    """Functions that take one without a keyword."""
    fallback: str
    """What a machine with no accelerator uses. The other branch of a choice with it is such a value."""


def serves(tree: Tree, node: Node, purpose: Purpose, hops: int = MAX_HOPS) -> bool:
    if _is_enum_member(tree, node):
        return False
    if _has_fallback(tree, node, purpose.fallback):
        return True
    node = _outermost(tree, node)
    parent = tree.parent(node)
    if isinstance(parent, cst.Arg) and isinstance(call := tree.parent(parent), cst.Call):
        position = purpose.positions.get(tree.called(call))
        if position is not None and argument(call, position) is parent:
            return True
        if last_name(call.func) in _DEFAULTS and parent is not call.args[0] and hops:
            keys = [string(each.value) or "" for each in call.args[:-1]]
            return any(map(purpose.names.search, keys)) or serves(tree, call, purpose, hops - 1)
    if any(purpose.names.search(label) for label in _labels(tree, node)):
        return True
    variables = [target for target in _targets(tree, node) if isinstance(target, cst.Name)]
    variables += _parametrized(tree, node)
    reads = (read for variable in variables for read in tree.references(variable)[:MAX_HOPS])
    return hops > 0 and any(serves(tree, read, purpose, hops // 3) for read in reads)


def _parametrized(tree: Tree, node: Node) -> list[cst.Name]:
    """The parameter of a test that gets the value from a `parametrize`."""
    decorator = tree.enclosing(node, cst.Decorator)
    function = tree.parent(decorator) if decorator else None
    if not isinstance(function, cst.FunctionDef):
        return []
    labels = set(_labels(tree, node))
    return [each.name for each in function.params.params if each.name.value in labels]


def _is_enum_member(tree: Tree, node: Node) -> bool:
    """It names one choice among several, and would become an alias of another."""
    owner = tree.enclosing(node, cst.ClassDef) if isinstance(tree.parent(node), cst.Assign) else None
    is_enum = owner is not None and any(last_name(base.value).endswith("Enum") for base in owner.bases)
    return is_enum and tree.enclosing(node, cst.FunctionDef) is None


def _has_fallback(tree: Tree, node: Node, fallback: str) -> bool:
    choice = tree.parent(node)
    if not isinstance(choice, cst.IfExp) or fallback not in (string(choice.body), string(choice.orelse)):
        return False
    return isinstance(tree.parent(choice), cst.Assign | cst.AnnAssign | cst.Return)


def _outermost(tree: Tree, node: Node) -> Node:
    """The largest expression that is still this value, or a collection of such values."""
    while wider := _widen(tree, node):
        node = wider
    return node


def _widen(tree: Tree, node: Node) -> Node | None:
    parent = tree.parent(node)
    if isinstance(parent, cst.IfExp):
        return None if node is parent.test else parent
    if isinstance(parent, cst.BooleanOperation | cst.BinaryOperation):
        is_suffix = node is parent.right and isinstance(parent.left, cst.BaseString)
        return None if is_suffix else parent
    if isinstance(parent, cst.ListComp | cst.GeneratorExp):
        return parent
    if isinstance(parent, cst.Attribute):
        return tree.call_of(parent) if parent.attr.value == "format" else None
    if isinstance(parent, cst.Element):
        return None if _column(tree, parent) else tree.parent(parent)
    call = tree.parent(parent)
    return call if isinstance(parent, cst.Arg) and _passes_through(call, parent) else None


def _passes_through(call: Node, given: cst.Arg) -> bool:
    if not isinstance(call, cst.Call) or given.keyword:
        return False
    return dotted(call.func) in _PASSES_THROUGH or (last_name(call.func) == "param" and not _several(call))


def _several(call: cst.Call) -> bool:
    return sum(each.keyword is None for each in call.args) > 1


def _column(tree: Tree, item: cst.Element | cst.Arg) -> str:
    """The name of an item in a row: of a `parametrize` with several names, or of `a, b = x, y`."""
    row = tree.parent(item)
    items = row.args if isinstance(row, cst.Call) else getattr(row, "elements", ())
    holder = tree.parent(row)
    names: list[str] = []
    if isinstance(holder, cst.Assign) and isinstance(target := holder.targets[0].target, cst.Tuple):
        names = [last_name(each.value) or "_" for each in target.elements]
    elif isinstance(holder, cst.Element):
        given = tree.parent(tree.parent(holder))
        names = _parameter_names(tree, tree.parent(given)) if isinstance(given, cst.Arg) else []
    elif isinstance(row, cst.Call) and last_name(row.func) == "product":
        decorator = tree.enclosing(row, cst.Decorator)
        names = _parameter_names(tree, decorator.decorator) if decorator else []
    index = list(items).index(item) if len(names) > 1 else len(names)
    return names[index] if index < len(names) else ""


def _parameter_names(tree: Tree, call: Node) -> list[str]:
    """The names of the columns of a `parametrize`, or of a `parameterized.expand`, which go by position."""
    test = tree.parent(tree.parent(call))
    if isinstance(call, cst.Call) and last_name(call.func) == "expand" and isinstance(test, cst.FunctionDef):
        return [each.name.value for each in test.params.params if each.name.value != "self"]
    if not (isinstance(call, cst.Call) and last_name(call.func) == "parametrize" and call.args):
        return []
    names = call.args[0].value
    if isinstance(names, cst.List | cst.Tuple):
        return [string(each.value) or "_" for each in names.elements]
    return re.findall(r"\w+", string(names) or "")


def _targets(tree: Tree, node: Node) -> list[Node]:
    parent = tree.parent(node)
    if isinstance(parent, cst.Assign):
        return [each.target for each in parent.targets]
    if isinstance(parent, cst.AnnAssign | cst.AugAssign | cst.NamedExpr | cst.For | cst.CompFor):
        return [parent.target] if node is not parent.target else []
    return [parent.name] if isinstance(parent, cst.Param) and node is parent.default else []


def _labels(tree: Tree, node: Node) -> Iterator[str]:
    """The names that the code gives to the value."""
    yield from map(last_name, _targets(tree, node))
    parent = tree.parent(node)
    if isinstance(parent, cst.Element):
        yield _column(tree, parent)
    elif isinstance(parent, cst.DictElement):
        yield (string(parent.key) or "") if node is parent.value else ""
        yield from (name for name in _labels(tree, tree.parent(parent)) if name in _MAPS_DEVICES)
    elif isinstance(parent, cst.Return | cst.Yield) and (function := tree.enclosing(node, cst.FunctionDef)):
        yield function.name.value
    elif isinstance(parent, cst.Arg) and isinstance(call := tree.parent(parent), cst.Call):
        yield from _argument_labels(tree, call, parent)


def _argument_labels(tree: Tree, call: cst.Call, given: cst.Arg) -> Iterator[str]:
    called, keyword = last_name(call.func), last_name(given.keyword)
    if called in ("parametrize", "expand"):
        values = argument(call, 0) if called == "expand" else argument(call, 1, "argvalues")
        if given is values and len(names := _parameter_names(tree, call)) == 1:
            yield names[0]
    elif keyword == "default":
        flags = (string(each.value) or "" for each in call.args if not each.keyword)
        yield from (flag.replace("-", "_") for flag in flags)
        yield from map(last_name, _targets(tree, call))
    elif keyword == "params" and (fixture := tree.enclosing(call, cst.FunctionDef)):
        yield fixture.name.value
    elif keyword:
        yield keyword
    elif called in ("param", "product"):
        yield _column(tree, given)
    elif called in _COLLECTS and isinstance(call.func, cst.Attribute):
        yield last_name(call.func.value)
    else:
        yield from _parameter(tree, call, given)


def _parameter(tree: Tree, call: cst.Call, given: cst.Arg) -> Iterator[str]:
    """The parameter that takes a positional argument, if the function is in this file."""
    index = list(call.args).index(given)
    if any(each.star for each in call.args[: index + 1]):
        return
    found: list[Node] = []
    if isinstance(call.func, cst.Name):
        found = tree.definitions(call.func)
    elif isinstance(call.func, cst.Attribute) and dotted(call.func.value) == "self":
        found = [each for each in tree.all(cst.FunctionDef) if each.name.value == call.func.attr.value]
    for function in found:
        if isinstance(function, cst.FunctionDef):
            names = [each.name.value for each in (*function.params.posonly_params, *function.params.params)]
            yield from [name for name in names if name not in ("self", "cls")][index : index + 1]


def expected_of(tree: Tree, node: Node) -> Iterator[Node]:
    """What is compared with the list or the dict that holds the node, at once or through a variable."""
    whole = node
    while isinstance(item := tree.parent(whole), cst.Element | cst.DictElement) and item.value is whole:
        whole = tree.parent(item)
    variables = [target for target in _targets(tree, whole) if isinstance(target, cst.Name)]
    reads = [read for variable in variables for read in tree.references(variable)]
    for place in (whole, *reads) if whole is not node else ():
        if other := compared_with(tree, place):
            yield other


def compared_with(tree: Tree, node: Node) -> Node | None:
    """The other side, if the node is in a comparison, a `startswith` or an `assertEqual`."""
    parent = tree.parent(node)
    if isinstance(parent, cst.Comparison):
        return parent.comparisons[0].comparator
    above = tree.parent(parent)
    if isinstance(parent, cst.Element) and isinstance(target := tree.parent(above), cst.ComparisonTarget):
        return compared_with(tree, above) if isinstance(target.operator, cst.In | cst.NotIn) else None
    if isinstance(parent, cst.ComparisonTarget) and isinstance(above, cst.Comparison):
        return above.left
    if isinstance(parent, cst.Arg) and isinstance(above, cst.Call) and isinstance(above.func, cst.Attribute):
        if above.func.attr.value == "startswith":
            return above.func.value
        if above.func.attr.value in ("assertEqual", "assertNotEqual") and parent in above.args[:2]:
            return next((each.value for each in above.args[:2] if each is not parent), None)
    return None
