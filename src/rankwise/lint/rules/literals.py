"""`"cuda"`, `"cuda:1"` and `f"cuda:{rank}"`, where they are used as a device."""

import re
from collections.abc import Iterator

import libcst as cst

from rankwise.lint.fixes import Fix
from rankwise.lint.guards import names_other_vendor
from rankwise.lint.sites import DEVICE, Context, Role, Site
from rankwise.lint.tree import Node, Tree, argument, dotted, last_name, string, walk
from rankwise.lint.usage import Purpose, compared_with, serves

_LITERAL = re.compile(r"cuda(?::(?:\d*|%[dis]|\{\w*\}))?")
_DEVICE = Purpose(
    names=re.compile(
        r"(?:^|_)(?:dev|devices?)(?:_?(?:types?|str|name|id|map|list|\d+))?$|^map_location$", re.IGNORECASE
    ),
    positions={
        **dict.fromkeys(("to", "to_empty", "device", "set_default_device", "Generator", "set_device"), 0),
        **dict.fromkeys(("autocast", "GradScaler", "is_autocast_enabled", "get_autocast_dtype"), 0),
        **dict.fromkeys(("init_device_mesh", "DeviceMesh", "get_default_backend_for_device"), 0),
        **dict.fromkeys(("get_device_module", "set_device_index", "synchronize", "Stream", "Event"), 0),
        "load": 1,
    },
    fallback="cpu",
)
_TENSOR_MEMBERS = frozenset({"shape", "numel", "contiguous", "record_stream", "data_ptr", "grad", "detach"})
_TAKES_A_TYPE = frozenset({"autocast", "GradScaler", "is_autocast_enabled", "get_autocast_dtype"})
_COMPARISON_HINT = (
    'If it means "on the accelerator", compare with its type; if it chooses a CUDA kernel, keep it.'
)


def check(context: Context) -> Iterator[Site]:
    tree = context.tree
    for node in cuda_strings(tree):
        if _is_deliberate(tree, node):
            continue
        message = f"{tree.code(node)} names CUDA as the device"
        if (other := compared_with(tree, node)) is not None:
            if _is_a_device(tree, other):
                fix = context.fix(node)
                _rewrite(tree, fix, node, fix.device_type())
                message = f"the comparison with {tree.code(node)} is false on every other accelerator"
                yield Site(DEVICE, node, message, _COMPARISON_HINT, fix, Role.GUARD)
        elif serves(tree, node, _DEVICE) or _is_indexed_item(tree, node):
            hint = "Use the type of torch.accelerator.current_accelerator()."
            yield Site(DEVICE, node, message, hint, _fix(context, node), Role.USE)
    yield from _tensor_flags(context)
    yield from _legacy_type_names(tree)


def cuda_strings(tree: Tree) -> Iterator[cst.SimpleString | cst.FormattedString]:
    for plain in tree.all(cst.SimpleString):
        if "cuda" in plain.value and _LITERAL.fullmatch(string(plain) or ""):
            yield plain
    for formatted in tree.all(cst.FormattedString):
        texts = [part.value if isinstance(part, cst.FormattedStringText) else "0" for part in formatted.parts]
        if re.fullmatch(r"cuda(:\d)?", "".join(texts)):
            yield formatted


def _is_deliberate(tree: Tree, node: Node) -> bool:
    """Whether "cuda" stands beside other accelerators, or is what is left when there is none."""
    parent = tree.parent(node)
    above = tree.parent(parent)
    if isinstance(parent, cst.ConcatenatedString) or tree.enclosing(node, cst.Annotation):
        return True
    if isinstance(parent, cst.Element):
        return names_other_vendor(above)
    if isinstance(parent, cst.Arg) and isinstance(above, cst.Call) and dotted(above.func) == "getattr":
        parent = above
    is_fallback = isinstance(parent, cst.Call | cst.IfExp | cst.BooleanOperation)
    return is_fallback and (
        any(last_name(each) == "current_accelerator" for each in walk(parent)) or names_other_vendor(parent)
    )


def _is_indexed_item(tree: Tree, node: Node) -> bool:
    """With an index, as in `("cuda:0", "cuda:1")`, an item can hardly be anything but a device."""
    is_item = isinstance(tree.parent(node), cst.Element) and not tree.enclosing(node, cst.ComparisonTarget)
    return is_item and "cuda:" in tree.code(node)


def _is_a_device(tree: Tree, node: Node) -> bool:
    nodes = [*walk(node), *walk(tree.value(node) or node)]
    return any(_DEVICE.names.search(last_name(each)) for each in nodes)


def _fix(context: Context, node: cst.SimpleString | cst.FormattedString) -> Fix:
    tree, fix = context.tree, context.fix(node)
    parent = tree.parent(node)
    call = tree.parent(parent)
    called = last_name(call.func) if isinstance(call, cst.Call) else ""
    if isinstance(call, cst.Call) and argument(call, None, "choices"):
        fix.unsafe("the option's `choices` would have to allow the new default")
    if called == "device" and compared_with(tree, call) is not None and not context.is_test_assertion(call):
        fix.unsafe("the comparison may choose a CUDA kernel")
    if string(node) == "cuda" and not context.options.device and _has_cpu_fallback(context, node):
        return fix.replace(node, f"{fix.torch('accelerator.current_accelerator', (2, 7))}().type")
    # A project's own device may be "cpu", for which these would switch on what was off.
    is_switch = called in _TAKES_A_TYPE or last_name(getattr(parent, "keyword", None)) == "device_type"
    return _rewrite(tree, fix, node, fix.device_type() if is_switch else fix.device())


def _has_cpu_fallback(context: Context, node: Node) -> bool:
    """Whether this is the first part of `"cuda" if torch.cuda.is_available() else "cpu"`."""
    choice = context.tree.parent(node)
    if not (isinstance(choice, cst.IfExp) and isinstance(choice.test, cst.Call) and node is choice.body):
        return False
    is_query = context.tree.qualified(choice.test.func) == "torch.cuda.is_available"
    return is_query and not context.patches_cuda


def _rewrite(tree: Tree, fix: Fix, node: cst.SimpleString | cst.FormattedString, device: str) -> Fix:
    if '"' in device and string(node) != "cuda":
        device = device.replace('"', "'") if node.quote.startswith('"') else device
    if isinstance(node, cst.FormattedString):
        if len(node.parts) == 1:
            return fix.replace(node, f"{node.start}{{{device}}}{tree.code(node)[len(node.start) + 4 :]}")
        start = tree.span(node)[0] + len(node.start)
        return fix.edit(start, start + len("cuda"), f"{{{device}}}")
    suffix = node.raw_value.removeprefix("cuda")
    if not suffix:
        return fix.replace(node, device)
    call = tree.call_of(tree.parent(node))
    if call and suffix in (":{}", ":{0}") and len(call.args) == 1 and (index := dotted(call.args[0].value)):
        return fix.replace(call, f"f{node.quote}{{{device}}}:{{{index}}}{node.quote}")
    suffix = suffix.replace("{", "{{").replace("}", "}}")
    return fix.replace(node, f"f{node.quote}{{{device}}}{suffix}{node.quote}")


def _tensor_flags(context: Context) -> Iterator[Site]:
    tree = context.tree
    for node in tree.all(cst.Attribute):
        if node.attr.value != "is_cuda" or tree.call_of(node) or tree.values(node):
            continue
        if dotted(node.value) in ("self", "args", "config", "cfg") or tree.qualified(node):
            continue
        fix = context.fix(node)
        if not _is_a_tensor(tree, node.value):
            fix.unsafe("the object may not be a tensor")
        start, end = tree.span(node)
        parent = tree.parent(node)
        is_bare = isinstance(parent, cst.If | cst.IfExp | cst.Assert | cst.BooleanOperation | cst.Return)
        is_bare = is_bare or bool(node.lpar) or (isinstance(parent, cst.Arg) and not parent.keyword)
        if not is_bare:
            fix.insert(start, "(")
        fix.edit(end - len("is_cuda"), end, f"device.type == {fix.device_type()}{'' if is_bare else ')'}")
        message = "`is_cuda` is false on every other accelerator"
        yield Site(DEVICE, node, message, _COMPARISON_HINT, fix, Role.GUARD, anchor=node.attr)


def _is_a_tensor(tree: Tree, node: Node) -> bool:
    """By how it is made, declared or used: a configuration object can have an `is_cuda` too."""
    made_by = [each.func for each in (node, *tree.values(node)) if isinstance(each, cst.Call)]
    if any(
        tree.qualified(each).startswith("torch.") or last_name(each) in ("cuda", "to") for each in made_by
    ):
        return True
    if not isinstance(node, cst.Name):
        return last_name(node) in ("weight", "bias", "grad")
    annotations = (getattr(each, "annotation", None) for each in tree.definitions(node))
    if any(last_name(each.annotation) == "Tensor" for each in annotations if each):
        return True
    return any(last_name(tree.parent(read)) in _TENSOR_MEMBERS for read in tree.references(node))


def _legacy_type_names(tree: Tree) -> Iterator[Site]:
    for node in tree.all(cst.SimpleString):
        if "cuda" in node.value and re.fullmatch(r"torch\.cuda\.[A-Z]\w*Tensor", node.raw_value):
            message = f"{node.value} names a CUDA tensor type"
            yield Site(DEVICE, node, message, "Give `dtype=` and `device=` instead.", role=Role.USE)
