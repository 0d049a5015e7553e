"""`"cuda"`, `"cuda:1"` and `f"cuda:{rank}"`, where they are used as a device."""

import re
from collections.abc import Iterator

import libcst as cst

from rankwise.devices import cuda_api
from rankwise.lint.editing.fixes import Fix
from rankwise.lint.flags import DEVICE, Context, Flag, Role
from rankwise.lint.syntax.tree import Node, Tree, argument, dotted, last_name, string, walk
from rankwise.lint.syntax.usage import Purpose, compared_with, expected_of, serves
from rankwise.lint.syntax.vendors import CUDA, Vendor

_INDEX = r"(?::(?:\d*|%[dis]|\{\w*\}))?"
_NOT_THE_CPU = Purpose(
    names=re.compile("^device_type$"),
    positions=dict.fromkeys(
        (
            *("autocast", "GradScaler", "is_autocast_enabled", "get_autocast_dtype"),
            *("get_default_backend_for_device", "get_device_module", "set_device_index"),
            *(
                "Stream",
                "Event",
                "current_stream",
                "get_rng_state",
                "get_device_name",
                "get_device_properties",
            ),
            *("memory_stats", "mem_get_info", *cuda_api.ACCELERATOR, *cuda_api.RENAMED),
        ),
        0,
    ),
    fallback="",
)
"""A project's own device may be "cpu", for which these would fail, or switch on what was off."""
_DEVICE = Purpose(
    names=re.compile(
        r"(?:^|_)(?:dev|devices?)(?:_?(?:types?|str|name|id|map|list|\d+))?$|^map_location$|^device_(?!count|mesh|info|prop|cap)[a-z]+$",
        re.IGNORECASE,
    ),
    positions={
        **_NOT_THE_CPU.positions,
        **dict.fromkeys(("to", "to_empty", "device", "set_default_device", "Generator"), 0),
        **dict.fromkeys(("init_device_mesh", "DeviceMesh"), 0),
        "load": 1,
    },
    fallback="cpu",
)
_TENSOR_MEMBERS = frozenset({"shape", "numel", "contiguous", "record_stream", "data_ptr", "grad", "detach"})
_TAKE_WORDS = frozenset({"print", "getattr", "debug", "info", "warning"})
_COMPARISON_HINT = (
    'If it means "on the accelerator", compare with its type; if it chooses a vendor\'s kernel, keep it.'
)


def check(context: Context) -> Iterator[Flag]:
    tree, vendor = context.tree, context.vendor
    for node in device_strings(tree, vendor):
        if _is_deliberate(tree, node, vendor):
            continue
        message = f"{tree.code(node)} names {vendor.label} as the device"
        if (other := compared_with(tree, node)) is not None:
            if _is_a_device(tree, other):
                fix = context.fix(node)
                _rewrite(tree, fix, node, fix.device_type())
                message = f"the comparison with {tree.code(node)} is false on every other accelerator"
                yield Flag(DEVICE, node, message, _COMPARISON_HINT, fix, Role.GUARD)
        elif _is_expected_device(context, node):
            fix = context.fix(node)
            _rewrite(tree, fix, node, fix.device_type())
            message = f"the test expects {tree.code(node)}, and gets another name on another accelerator"
            yield Flag(DEVICE, node, message, "Expect the accelerator's type.", fix, Role.USE)
        elif serves(tree, node, _DEVICE) or _is_indexed_item(tree, node):
            hint = "Use the type of torch.accelerator.current_accelerator()."
            yield Flag(DEVICE, node, message, hint, _fix(context, node), Role.USE)
    yield from _tensor_flags(context)
    yield from _visible_devices(tree) if vendor is CUDA else ()
    yield from _legacy_type_names(tree, vendor)


def device_strings(tree: Tree, vendor: Vendor) -> Iterator[cst.SimpleString | cst.FormattedString]:
    for plain in tree.all(cst.SimpleString):
        if vendor.device in plain.value and re.fullmatch(vendor.device + _INDEX, string(plain) or ""):
            yield plain
    for formatted in tree.all(cst.FormattedString):
        texts = [part.value if isinstance(part, cst.FormattedStringText) else "0" for part in formatted.parts]
        if re.fullmatch(rf"{vendor.device}(:\d)?", "".join(texts)):
            yield formatted


def _is_deliberate(tree: Tree, node: Node, vendor: Vendor) -> bool:
    """Whether "cuda" stands beside other accelerators, or is what is left when there is none."""
    parent = tree.parent(node)
    above = tree.parent(parent)
    if isinstance(parent, cst.ConcatenatedString) or tree.enclosing(node, cst.Annotation):
        return True
    if isinstance(parent, cst.Element):
        return vendor.has_rival_in(above)
    if isinstance(parent, cst.DictElement) and string(parent.value) == "cpu":
        return True  # In `map_location`, it names the device that a checkpoint was saved from.
    if isinstance(parent, cst.Arg) and isinstance(above, cst.Call) and dotted(above.func) == "getattr":
        parent = above
    is_fallback = isinstance(parent, cst.Call | cst.IfExp | cst.BooleanOperation)
    return is_fallback and (
        any(last_name(each) == "current_accelerator" for each in walk(parent)) or vendor.has_rival_in(parent)
    )


def _is_indexed_item(tree: Tree, node: Node) -> bool:
    """With an index, as in `("cuda:0", "cuda:1")`, an item can hardly be anything but a device."""
    parent = tree.parent(node)
    if isinstance(parent, cst.Arg):
        return (
            not (string(node) or "").endswith(":")
            and ":" in tree.code(node)
            and not is_only_a_word(tree, node)
        )
    is_item = isinstance(parent, cst.Element) and not tree.enclosing(node, cst.ComparisonTarget)
    return is_item and ":" in tree.code(node)


def is_only_a_word(tree: Tree, text: Node) -> bool:
    call = tree.parent(tree.parent(text))
    return isinstance(call, cst.Call) and last_name(call.func) in _TAKE_WORDS


def _is_expected_device(context: Context, node: Node) -> bool:
    others = expected_of(context.tree, node)
    return any(context.is_test_assertion(other) and _is_a_device(context.tree, other) for other in others)


def _is_a_device(tree: Tree, node: Node) -> bool:
    nodes = [*walk(node), *walk(tree.value(node) or node)]
    return any(_DEVICE.names.search(last_name(each)) for each in nodes)


def _fix(context: Context, node: cst.SimpleString | cst.FormattedString) -> Fix:
    tree, fix = context.tree, context.fix(node)
    parent = tree.parent(node)
    call = tree.parent(parent)
    called = tree.called(call) if isinstance(call, cst.Call) else ""
    if last_name(getattr(parent, "keyword", None)) == "device_types":
        fix.unsafe("it may register a kernel that is written for that device")
    if isinstance(call, cst.Call) and argument(call, None, "choices"):
        fix.unsafe("the option's `choices` would have to allow the new default")
    if called == "device" and compared_with(tree, call) is not None and not context.is_test_assertion(call):
        fix.unsafe(f"the comparison may choose a {context.vendor.label} kernel")
    has_generic_form = string(node) == context.vendor.device and fix.supports((2, 7))
    if has_generic_form and not context.options.device and _has_cpu_fallback(context, node):
        return fix.replace(node, f"{fix.torch('accelerator.current_accelerator', (2, 7))}().type")
    is_key = isinstance(parent, cst.DictElement) and node is parent.key
    # In `["cpu", "cuda"]`, a device that falls back to the CPU would run the first case twice.
    is_beside_cpu = isinstance(parent, cst.Element) and "cpu" in map(string, walk(call))
    is_placement = context.options.device and not (
        is_key or is_beside_cpu or serves(tree, node, _NOT_THE_CPU)
    )
    return _rewrite(tree, fix, node, fix.device() if is_placement else fix.device_type())


def _has_cpu_fallback(context: Context, node: Node) -> bool:
    """Whether this is the first part of `"cuda" if torch.cuda.is_available() else "cpu"`."""
    choice = context.tree.parent(node)
    if not (isinstance(choice, cst.IfExp) and isinstance(choice.test, cst.Call) and node is choice.body):
        return False
    is_query = context.tree.qualified(choice.test.func) == f"{context.vendor.module}.is_available"
    return is_query and not context.may_be_mocked("is_available")


def _rewrite(tree: Tree, fix: Fix, node: cst.SimpleString | cst.FormattedString, device: str) -> Fix:
    if ":" not in tree.code(node):
        return fix.replace(node, device)
    if _as_template(tree, fix, node, device) or ('"' not in device and _as_f_string(tree, fix, node, device)):
        return fix
    device = device.replace('"', "'") if node.quote.startswith('"') else device
    if isinstance(node, cst.FormattedString):
        start = tree.span(node)[0] + len(node.start)
        return fix.edit(start, tree.text.index(":", start), f"{{{device}}}")
    suffix = node.raw_value[node.raw_value.index(":") :].replace("{", "{{").replace("}", "}}")
    return fix.replace(node, f"f{node.quote}{{{device}}}{suffix}{node.quote}")


def _as_template(tree: Tree, fix: Fix, text: Node, device: str) -> bool:
    """Keeps `"cuda:%d" % index` a template, since `%d` also takes a float and an f-string would not."""
    whole = tree.parent(text)
    if not (isinstance(whole, cst.BinaryOperation) and ":%" in (string(text) or "")):
        return False
    if not isinstance(whole.operator, cst.Modulo) or isinstance(
        tree.value(whole.right) or whole.right, cst.Tuple
    ):
        return False
    start, end = tree.span(whole.right)
    opening, closing = ("", "") if whole.right.lpar else ("(", ")")
    fix.replace(text, re.sub(r"\w+:", "%s:", tree.code(text))).insert(start, f"{opening}{device}, ")
    fix.insert(end, closing)
    return True


def _as_f_string(tree: Tree, fix: Fix, node: cst.SimpleString | cst.FormattedString, device: str) -> bool:
    """Writes `"cuda:{}".format(rank)` as one f-string. The index stays, as it may have its own fix."""
    if (found := _formatting(tree, node)) is None:
        return False
    whole, index = found
    (start, end), (index_start, index_end) = tree.span(whole), tree.span(index)
    code, around = tree.code(index), tree.text[start:index_start] + tree.text[index_end:end]
    quote = next((each for each in (node.quote[0], '"', "'") if each not in code), "")
    if not quote or "#" in around or re.search(r"[\r\n\\#:!{},]|\byield\b", code):
        return False
    space = " " if tree.text[start - 1 : start].isalnum() else ""
    fix.edit(start, index_start, f"{space}f{quote}{{{device}}}:{{").edit(index_end, end, f"}}{quote}")
    return True


def _formatting(tree: Tree, text: Node) -> tuple[Node, Node] | None:
    """The expression that puts an index into the string, and that index."""
    template, parent = (string(text) or "").partition(":")[2], tree.parent(text)
    if isinstance(parent, cst.BinaryOperation) and text is parent.left:
        right = parent.right
        if not template and isinstance(right, cst.Call) and dotted(right.func) == "str":
            return (parent, right.args[0].value) if len(right.args) == 1 and argument(right, 0) else None
    call = tree.call_of(parent) if last_name(parent) == "format" else None
    if call and template.startswith("{") and len(call.args) == 1:
        given = argument(call, 0, template[1:-1])
        return (call, given.value) if given else None
    return None


def _tensor_flags(context: Context) -> Iterator[Flag]:
    tree = context.tree
    for node in tree.all(cst.Attribute):
        if node.attr.value != f"is_{context.vendor.device}" or tree.call_of(node) or tree.values(node):
            continue
        if dotted(node.value) in ("self", "args", "config", "cfg") or tree.qualified(node):
            continue
        fix = context.fix(node)
        if not _is_a_tensor(tree, node.value):
            fix.unsafe("the object may not be a tensor")
        _compare_type(tree, fix, node)
        message = f"`{node.attr.value}` is false on every other accelerator"
        yield Flag(DEVICE, node, message, _COMPARISON_HINT, fix, Role.GUARD, anchor=node.attr)


def _compare_type(tree: Tree, fix: Fix, flag: cst.Attribute) -> None:
    (start, end), parent = tree.span(flag), tree.parent(flag)
    operator, closing = "==", ""
    is_bare = isinstance(parent, cst.If | cst.IfExp | cst.Assert | cst.BooleanOperation | cst.Return)
    is_bare = is_bare or bool(flag.lpar) or isinstance(parent, cst.Assign | cst.Arg | cst.GeneratorExp)
    if not is_bare and isinstance(parent, cst.UnaryOperation) and isinstance(parent.operator, cst.Not):
        fix.edit(tree.span(parent)[0], start, "")
        operator = "!="
    elif not is_bare:
        fix.insert(start, "(")
        closing = ")"
    fix.edit(end - len(flag.attr.value), end, f"device.type {operator} {fix.device_type()}{closing}")


def _is_a_tensor(tree: Tree, node: Node) -> bool:
    """By how it is made, declared or used: a configuration object can have an `is_cuda` too."""
    made_by = [each.func for each in (node, *tree.values(node)) if isinstance(each, cst.Call)]
    if any(
        tree.qualified(each).startswith("torch.") or last_name(each) in ("cuda", "xpu", "to")
        for each in made_by
    ):
        return True
    if not isinstance(node, cst.Name):
        return last_name(node) in ("weight", "bias", "grad")
    loops = (getattr(tree.parent(each), "iter", None) for each in tree.definitions(node))
    if any(
        isinstance(loop, cst.Call) and last_name(loop.func) in ("parameters", "buffers") for loop in loops
    ):
        return True
    annotations = (getattr(each, "annotation", None) for each in tree.definitions(node))
    if any(last_name(each.annotation) == "Tensor" for each in annotations if each):
        return True
    return any(last_name(tree.parent(read)) in _TENSOR_MEMBERS for read in tree.references(node))


def _visible_devices(tree: Tree) -> Iterator[Flag]:
    """Each place that sets CUDA_VISIBLE_DEVICES."""
    keys: list[Node | None] = [target for target, _ in tree.assignments if isinstance(target, cst.Subscript)]
    keys += [given.keyword for given in tree.all(cst.Arg)]
    keys += [entry.key for entry in tree.all(cst.DictElement)]
    for key in filter(None, keys):
        if (string(key) or last_name(key)).upper() == "CUDA_VISIBLE_DEVICES":
            message = "CUDA_VISIBLE_DEVICES hides no device of another accelerator"
            hint = "Set that accelerator's variable too, such as ZE_AFFINITY_MASK for XPU."
            if not re.search(r"ZE_AFFINITY_MASK|(?<!CUDA)_VISIBLE_DEVICES", tree.text, re.IGNORECASE):
                yield Flag(DEVICE, key, message, hint, severity="warning")


def _legacy_type_names(tree: Tree, vendor: Vendor) -> Iterator[Flag]:
    for node in tree.all(cst.SimpleString):
        if vendor.device in node.value and re.fullmatch(
            rf"torch\.{vendor.device}\.[A-Z]\w*Tensor", node.raw_value
        ):
            message = f"{node.value} names a tensor type of {vendor.label} only"
            yield Flag(DEVICE, node, message, cuda_api.LEGACY_ADVICE, role=Role.USE)
