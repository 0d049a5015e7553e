"""Follows a value back, within one file, to the expressions that it may come from."""

from collections.abc import Iterator

import libcst as cst

from rankwise.lint.syntax.tree import Node, Tree, argument, dotted, last_name, string, walk


def origins(tree: Tree, value: Node) -> set[Node]:
    """Every node of every expression that may flow into the value."""
    seen: set[Node] = set()
    pending = [value]
    while pending:
        for node in walk(pending.pop()):
            if node not in seen:
                seen.add(node)
                pending.extend(_sources(tree, node))
    return seen


def _sources(tree: Tree, node: Node) -> Iterator[Node]:
    if isinstance(node, cst.Attribute):
        yield from filter(None, tree.values(node))
    if not (isinstance(node, cst.Name) and tree.is_read(node)):
        return
    yield from filter(None, tree.values(node))
    for definition in tree.definitions(node):
        holder = tree.parent(definition)
        if isinstance(definition, cst.Param):
            yield from _arguments(tree, definition)
        elif isinstance(holder, cst.For | cst.CompFor):
            yield holder.iter
        elif isinstance(definition, cst.FunctionDef):
            yield from (
                each.value for each in walk(definition) if isinstance(each, cst.Return) and each.value
            )


def _arguments(tree: Tree, parameter: cst.Param) -> Iterator[Node]:
    """What the parameter is given: by its default, a `parametrize`, a fixture or a call."""
    name, function = parameter.name.value, tree.parent(tree.parent(parameter))
    if parameter.default:
        yield parameter.default
    if not isinstance(function, cst.FunctionDef) or name in ("self", "cls"):
        return
    for decorator in function.decorators:
        words = " ".join(string(each) or "" for each in walk(decorator)).replace(",", " ").split()
        if name in words or "parameterized" in dotted(getattr(decorator.decorator, "func", None)):
            yield decorator
    for fixture in tree.all(cst.FunctionDef):
        if fixture.name.value == name and fixture.decorators:
            yield fixture
    names = [each.name.value for each in (*function.params.posonly_params, *function.params.params)]
    names = [each for each in names if each not in ("self", "cls")]
    position = names.index(name) if name in names else None
    for call in tree.all(cst.Call):
        if last_name(call.func) == function.name.value and (given := argument(call, position, name)):
            yield given.value
