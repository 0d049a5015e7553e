"""Names in `torch.cuda` or `torch.xpu`, apart from CUDA's AMP, and the profiler's activity for either."""

from collections.abc import Iterator

import libcst as cst

from rankwise.devices import cuda_api
from rankwise.lint.editing.fixes import Fix
from rankwise.lint.flags import DEPRECATED, DEVICE, Context, Flag, Role
from rankwise.lint.syntax.tree import Node, Tree, argument, dotted, last_name
from rankwise.lint.syntax.vendors import CUDA


def check(context: Context) -> Iterator[Flag]:
    tree, vendor = context.tree, context.vendor
    for whole, qualified in tree.imported:
        if qualified.startswith("torch.") and f".ProfilerActivity.{vendor.label}." in f"{qualified}.":
            members = qualified.partition(f".{vendor.label}")[2].count(".")
            yield from _profiler_activity(context, _without(whole, members))
        elif qualified.startswith(f"{vendor.module}.") and not isinstance(
            tree.parent(whole), cst.AssignTarget
        ):
            node, name = _member(whole, qualified)
            has_own_rule = name == "amp" and vendor is CUDA
            if not has_own_rule and not tree.is_variable(node):
                yield from _flags(context, node, name)
        elif qualified == vendor.module and _is_handed_on(context, whole):
            fix = context.fix(whole).unsafe("what is done with the module cannot be followed")
            fix.replace(whole, fix.device_module())
            hint = "Use torch.get_device_module(device_type)."
            yield Flag(
                DEVICE, whole, f"`{vendor.module}` is the module of {vendor.label} only", hint, fix, Role.USE
            )
    for statement in tree.all(cst.ImportFrom):
        is_vendors = not statement.relative and f"{dotted(statement.module)}.".startswith(f"{vendor.module}.")
        if is_vendors and isinstance(statement.names, cst.ImportStar):
            message = f"the names from this `import *` work only on {vendor.label}"
            yield Flag(
                DEVICE, statement, message, "Import them by name, so that they can be ported.", role=Role.USE
            )


def _is_handed_on(context: Context, module: Node) -> bool:
    """The uses of a plain alias are reported one by one; those of an attribute or a result cannot be."""
    tree = context.tree
    holder = tree.parent(module)
    if isinstance(holder, cst.Assign):
        target = holder.targets[0].target
        return not isinstance(target, cst.Name) or tree.value(target) is not module
    if isinstance(holder, cst.IfExp):
        return not context.vendor.has_rival_in(holder)
    return isinstance(holder, cst.Return)


def _member(node: cst.BaseExpression, qualified: str) -> tuple[cst.BaseExpression, str]:
    """The part of a dotted expression that names a member of `torch.cuda`."""
    parts = qualified.split(".")[2:]
    if parts[0] in cuda_api.SUBMODULES and len(parts) > 1:
        parts = parts[1:]
    return _without(node, len(parts) - 1), parts[0]


def _without(node: cst.BaseExpression, attributes: int) -> cst.BaseExpression:
    for _ in range(attributes):
        node = node.value if isinstance(node, cst.Attribute) else node
    return node


def _flags(context: Context, node: cst.BaseExpression, written: str) -> Iterator[Flag]:
    module, label = context.vendor.module, context.vendor.label
    name = cuda_api.RENAMED.get(written, written)
    message = f"`{module}.{written}` works only on {label}"
    if cuda_api.LEGACY_TYPE.fullmatch(name):
        hint = cuda_api.LEGACY_ADVICE
        yield Flag(DEVICE, node, message, hint, _tensor_from_list(context, node, name), Role.USE)
        return
    if last_name(context.tree.parent(context.tree.call_of(node) or node)) == "cuda_stream":
        hint = "Other accelerators' streams have other handles. Keep it below a check for CUDA."
        yield Flag(DEVICE, node, "`cuda_stream` has no generic form", hint, role=Role.VENDOR_ONLY)
        return
    if not _is_portable(context.tree, node, name):
        hint = cuda_api.ADVICE.get(name, cuda_api.NO_EQUIVALENT)
        hint = hint.replace("torch.cuda", module).replace("check for CUDA", f"check for {label}")
        yield Flag(DEVICE, node, f"`{module}.{name}` has no generic form", hint, role=Role.VENDOR_ONLY)
        return
    fix = context.fix(node)
    if name in cuda_api.TOP_LEVEL and not fix.supports(cuda_api.TOP_LEVEL[name]):
        # It runs anywhere as it is, so no guard needs to wait for it.
        message = f"`{module}.{name}` is `torch.{name}`, which the project's oldest torch lacks"
        yield Flag(DEVICE, node, message, "Every accelerator raises it, so it can stay.", severity="warning")
        return
    hint = f"Use {_rewrite(context, fix, node, name)}."
    is_arithmetic = isinstance(context.tree.parent(context.tree.parent(node)), cst.BinaryOperation)
    if name in cuda_api.QUERIES and not is_arithmetic:
        yield Flag(DEVICE, node, f"`{module}.{name}` sees only {label} devices", hint, fix, Role.GUARD)
    else:
        # Naming a type runs nothing on the device, so no guard needs to wait for it.
        role = Role.OTHER if _is_type(context.tree, node) else Role.USE
        yield Flag(DEVICE, node, message, hint, fix, role)
    if name != written:
        yield Flag(DEPRECATED, node, f"`{module}.{written}` is deprecated", hint, fix)


def _tensor_from_list(context: Context, node: Node, name: str) -> Fix | None:
    """Anything but a list may be a size, for which the old constructor makes an empty tensor."""
    call, dtype = context.tree.call_of(node), cuda_api.LEGACY_DTYPES.get(name)
    if not (call and dtype and len(call.args) == 1 and (given := argument(call, 0))):
        return None
    if not isinstance(given.value, cst.List | cst.ListComp):
        return None
    fix = context.fix(node)
    fix.replace(node, fix.torch("tensor"))
    return fix.append_argument(call, f"dtype={fix.torch(dtype)}, device={fix.device()}")


def _is_portable(tree: Tree, node: Node, name: str) -> bool:
    if name != "get_device_properties":
        return name in cuda_api.DEVICE_MODULE or name in cuda_api.TOP_LEVEL
    call = tree.call_of(node)
    holder = tree.parent(call or node)
    reads: list[Node] = [call or node]
    if isinstance(holder, cst.Assign) and isinstance(variable := holder.targets[0].target, cst.Name):
        reads = tree.references(variable)
    return all(last_name(tree.parent(read)) in cuda_api.COMMON_PROPERTIES for read in reads)


def _rewrite(context: Context, fix: Fix, node: cst.BaseExpression, name: str) -> str:
    """Returns the new form, for the hint."""
    tree = context.tree
    call = tree.call_of(node)
    is_type = _is_type(tree, node)
    if since := cuda_api.TOP_LEVEL.get(name) or (is_type and cuda_api.ANNOTATIONS.get(name)):
        fix.replace(node, fix.torch(name, since))
        return f"torch.{name}"
    if is_type:
        fix.obstacle = "an annotation cannot hold a call"
    generic = cuda_api.ACCELERATOR.get(name)
    if generic and call and fix.supports(generic.since) and _acts_the_same(context, call, name):
        fix.replace(node, fix.torch(f"accelerator.{generic.name}"))
        for given in call.args:
            if given.keyword and isinstance(given.equal, cst.AssignEqual):
                start = tree.span(given)[0]
                fix.edit(
                    start, start + len(tree.code(given.keyword) + tree.module.code_for_node(given.equal)), ""
                )
        return f"torch.accelerator.{generic.name}()"
    fix.replace(node, f"{fix.device_module()}.{name}")
    return f"torch.get_device_module(device_type).{name}"


def _is_type(tree: Tree, node: Node) -> bool:
    """In an annotation, in `Optional[...]` and the like, or as the first argument of `cast`."""
    parent = tree.parent(node)
    call = tree.parent(parent)
    if isinstance(call, cst.Call) and tree.qualified(call.func) == "typing.cast":
        return parent is call.args[0]
    generic = tree.enclosing(node, cst.Subscript) if isinstance(parent, cst.Index) else None
    is_generic = generic is not None and tree.qualified(generic.value).startswith("typing.")
    return is_generic or tree.enclosing(node, cst.Annotation) is not None


def _acts_the_same(context: Context, call: cst.Call, name: str) -> bool:
    """Whether `torch.accelerator` would do what `torch.cuda` did, also on a machine with no device."""
    if context.may_be_mocked(name) or any(given.star for given in call.args):
        return False
    if name in cuda_api.QUERIES or context.conditions.has_device(call):
        return True
    # Without a device both forms raise, though not the same exception.
    return not cuda_api.ACCELERATOR[name].needs_device and not context.catches_errors(call)


def _profiler_activity(context: Context, node: cst.BaseExpression) -> Iterator[Flag]:
    holder = context.tree.parent(node)
    is_listed = isinstance(holder, cst.Element) and context.vendor.has_rival_in(context.tree.parent(holder))
    if is_listed or not isinstance(node, cst.Attribute):
        return
    fix, activities = context.fix(node), context.tree.code(node.value)
    fix.replace(node, f"getattr({activities}, {fix.device_type()}.upper(), {activities}.PrivateUse1)")
    message = f"`ProfilerActivity.{context.vendor.label}` records nothing on other accelerators"
    yield Flag(DEVICE, node, message, "Look the activity up by the accelerator's type.", fix, Role.USE)
