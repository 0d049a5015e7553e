"""`x.cuda()`, `x.cuda(rank)` and `x.xpu()`."""

import functools
import re
from collections.abc import Iterator, Sequence

import libcst as cst

from rankwise.lint import project
from rankwise.lint.editing.fixes import Fix
from rankwise.lint.flags import DEVICE, Context, Flag, Role
from rankwise.lint.syntax.tree import MAX_HOPS, Node, Tree, argument, dotted, last_name, string, walk

_INDEX_FUNCTIONS = (
    "int",
    "get_rank",
    "get_local_rank",
    "get_device",
    "current_device",
    "current_device_index",
)
_RANK = re.compile(r"(?:^|_)(?:rank|(?:device|gpu)_(?:index|idx))$", re.IGNORECASE)


def check(context: Context) -> Iterator[Flag]:
    tree, vendor = context.tree, context.vendor
    method = vendor.device
    has_own_class = functools.cache(lambda: _knows_a_class_with(method, tree))
    for node in tree.all(cst.Attribute):
        call = tree.call_of(node) if node.attr.value == method else None
        if call is None or tree.qualified(node) == vendor.module or _is_module(tree, node.value):
            continue
        function = tree.enclosing(node, cst.FunctionDef)
        if function and function.name.value == method:
            continue  # A `cuda` method is meant to use CUDA.
        fix = _fix(context, call, node)
        makers = [each.func for each in (node.value, *tree.values(node.value)) if isinstance(each, cst.Call)]
        if any("storage" in last_name(each).lower() for each in (node.value, *makers)):
            fix.obstacle = "a storage's `to` takes only `device=`, with a torch.device"
        elif _is_duck_typed(context, node) or _may_have_own_method(tree, makers, has_own_class()):
            fix.unsafe(f"the object may have a `{method}` or `to` method of its own")
        hint = "Use `.to(device)`, with the type of torch.accelerator.current_accelerator()."
        yield Flag(
            DEVICE, node, f"`.{method}()` moves to {vendor.label} only", hint, fix, Role.USE, anchor=node.attr
        )


def _is_module(tree: Tree, node: Node) -> bool:
    """Another library's function, such as `tvm.cuda(0)`, is no method."""
    found = tree.definitions(node) if isinstance(node, cst.Name) else []
    return any(isinstance(each, cst.Import) for each in found)


def _is_duck_typed(context: Context, method: cst.Attribute) -> bool:
    """Whether the object is imported, or all that is known of it is `hasattr(x, "cuda")`."""
    tests = (node for condition in context.conditions.at(method) for node in walk(condition.test))
    asked = (call for call in tests if isinstance(call, cst.Call) and dotted(call.func) == "hasattr")
    is_asked = any(string(given.value) == method.attr.value for call in asked for given in call.args)
    return is_asked or bool(context.tree.qualified(method.value))


def _fix(context: Context, call: cst.Call, method: cst.Attribute) -> Fix:
    tree, fix = context.tree, context.fix(call)
    fix.replace(method.attr, "to")
    given = argument(call, 0, "device")
    others = [each for each in call.args if each is not given]
    if any(last_name(each.keyword) not in ("non_blocking", "memory_format") for each in others):
        fix.obstacle = "`to` takes these arguments in another order"
    elif tree.qualified(method.value) in ("torch.Tensor", "torch.nn.Module"):
        fix.obstacle = "the method is called through its class"
    elif given is None:
        fix.prepend_argument(call, fix.device())
    elif dotted(given.value) == "None":
        fix.replace(given.value, fix.device())
    elif _is_index(tree, given.value, MAX_HOPS):
        start, end = tree.span(given.value)
        fix.insert(start, f"{fix.torch('device')}({fix.device()}, ").insert(end, ")")
    elif not _is_device_of(method.attr.value, tree, given.value):
        fix.unsafe("the argument may be None or a CPU device, which `to` accepts without moving anything")
    return fix


def _is_index(tree: Tree, node: Node, hops: int) -> bool:
    """Whether the value is a number, or else None, which `torch.device` takes in the same way."""
    if isinstance(node, cst.Integer) or dotted(node) == "None":
        return True
    if isinstance(node, cst.Call):
        return last_name(node.func) in _INDEX_FUNCTIONS
    if isinstance(node, cst.IfExp):
        return hops > 0 and all(_is_index(tree, arm, hops - 1) for arm in (node.body, node.orelse))
    if isinstance(node, cst.Attribute) and node.attr.value == "index":
        return "device" in tree.code(node.value)
    if isinstance(node, cst.BinaryOperation):
        return hops > 0 and _is_index(tree, node.left, hops - 1)
    values = tree.values(node)
    if isinstance(node, cst.Attribute):  # One that starts as None is given its value somewhere else.
        values = [value for value in values if dotted(value) != "None"]
    if known := [value for value in values if value]:
        is_known = len(known) == len(values)
        return is_known and hops > 0 and all(_is_index(tree, value, hops // 2) for value in known)
    found = tree.definitions(node) if isinstance(node, cst.Name) else []
    if len(found) == 1 and _is_declared_int(tree, found[0]):
        return True
    return bool(_RANK.search(last_name(node))) and not any(_is_declared_device(tree, each) for each in found)


def _is_declared_device(tree: Tree, definition: Node) -> bool:
    """By a parameter's annotation or default, or by what a loop goes over."""
    parts = [getattr(definition, "annotation", None), getattr(definition, "default", None)]
    parts.append(getattr(tree.parent(definition), "iter", None))
    words = (string(each) or dotted(each) for part in parts if part for each in walk(part))
    return any(re.fullmatch(r"str|devices?|cuda.*|xpu.*", word) for word in words)


def _is_declared_int(tree: Tree, definition: Node) -> bool:
    if isinstance(definition, cst.Param):
        return definition.annotation is not None and dotted(definition.annotation.annotation) == "int"
    loop = tree.parent(definition)
    is_loop = isinstance(loop, cst.For | cst.CompFor) and isinstance(loop.iter, cst.Call)
    return is_loop and dotted(getattr(getattr(loop, "iter", None), "func", None)) == "range"


def _is_device_of(kind: str, tree: Tree, node: Node) -> bool:
    node = tree.value(node) or node
    if isinstance(node, cst.Call) and tree.qualified(node.func) == "torch.device" and node.args:
        node = node.args[0].value
    text = node.parts[0] if isinstance(node, cst.FormattedString) and node.parts else None
    return (string(node) or str(getattr(text, "value", ""))).startswith(kind)


def _knows_a_class_with(method: str, tree: Tree) -> bool:
    """Whether the file defines the method, or may import an object that has it and has no `to`."""
    if any(function.name.value == method for function in tree.all(cst.FunctionDef)):
        return True
    defines = re.compile(rf"def\s+{method}\s*\(").search
    for name in {name for _, name in tree.imported if not name.startswith("torch.")}:
        found = project.find_module(name, tree.path)
        module = project.text_of(found[0]) if found else ""
        if defines(module) and "def to(" not in module:
            classes = re.findall(r"^class (\w+)", module, re.MULTILINE)
            owners = [each for each in classes if defines(project.definition_in(module, each))]
            source = project.definition_text(name, tree.path)
            if not source or any(owner in source for owner in owners):
                return True
    return False


def _may_have_own_method(tree: Tree, makers: Sequence[Node], has_own_class: bool) -> bool:
    """`makers` are the functions and classes that the object may come from."""
    names = [tree.qualified(maker) for maker in makers]
    if names and all(name.startswith("torch.") for name in names):
        return False
    classes = [project.definition_text(name, tree.path) for name in names if name]
    classes += [
        project.definition_in(tree.text, maker.value) for maker in makers if isinstance(maker, cst.Name)
    ]
    return has_own_class or any(re.search(r"def (cuda|xpu|to)\(", text) for text in classes)
