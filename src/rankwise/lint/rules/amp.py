"""`torch.cuda.amp`, and a `GradScaler` that is left to its default device."""

from collections.abc import Iterator

import libcst as cst

from rankwise.lint.editing.fixes import Fix
from rankwise.lint.flags import DEPRECATED, DEVICE, Context, Flag, Role
from rankwise.lint.syntax.tree import Node, argument
from rankwise.lint.syntax.vendors import CUDA

_SINCE = (2, 4)
_NAMES = ("autocast", "GradScaler", "custom_fwd", "custom_bwd")
_AUTOCAST_PARAMETERS = ("enabled", "dtype", "cache_enabled")
_SCALERS = ("torch.amp.GradScaler", "torch.GradScaler", "torch.amp.grad_scaler.GradScaler")


def check(context: Context) -> Iterator[Flag]:
    if context.vendor is not CUDA:
        return
    tree = context.tree
    old = [
        (node, name.rpartition(".")[2]) for node, name in tree.imported if name.startswith("torch.cuda.amp.")
    ]
    old = [(node, name) for node, name in old if name in _NAMES]
    used_as_class = {name for node, name in old if _is_class_use(context, node)}
    for node, name in old:
        if tree.is_variable(node):
            continue
        fix = _fix(context, node, name)
        if fix and name in used_as_class:
            fix.unsafe(
                "the old class is used elsewhere in the file, and the new object is not an instance of it"
            )
        hint = f"Use torch.amp.{name} with the accelerator's type."
        yield Flag(DEVICE, node, f"`torch.cuda.amp.{name}` works only on CUDA", hint, fix, Role.USE)
        yield Flag(DEPRECATED, node, f"`torch.cuda.amp.{name}` is deprecated", hint, fix)
    for node, name in tree.imported:
        call = tree.call_of(node) if name in _SCALERS else None
        if call and not argument(call, 0, "device") and not any(given.star for given in call.args):
            fix = context.fix(node)
            fix.prepend_argument(call, fix.device_type())
            message = "`GradScaler` defaults to CUDA, and switches itself off on other accelerators"
            yield Flag(DEVICE, node, message, "Pass the accelerator's type.", fix, Role.USE)


def _is_class_use(context: Context, node: Node) -> bool:
    tree = context.tree
    is_decorator = isinstance(tree.parent(node), cst.Decorator)
    return not (tree.call_of(node) or is_decorator or tree.enclosing(node, cst.Annotation))


def _fix(context: Context, node: Node, name: str) -> Fix | None:
    tree, fix = context.tree, context.fix(node)
    call = tree.call_of(node)
    new = fix.torch(f"amp.{name}", _SINCE)
    if tree.enclosing(node, cst.Annotation):
        return fix.replace(node, new)
    if call is None:
        is_decorator = name.startswith("custom") and isinstance(tree.parent(node), cst.Decorator)
        return fix.replace(node, f"{new}(device_type={fix.device_type()})") if is_decorator else None
    fix.replace(node, new)
    if name.startswith("custom"):
        return fix.append_argument(call, f"device_type={fix.device_type()}")
    fix.prepend_argument(call, fix.device_type())
    if name == "autocast":
        _keep_autocast_arguments(context, fix, call)
    return fix


def _keep_autocast_arguments(context: Context, fix: Fix, call: cst.Call) -> None:
    """The new form takes them in another order, and its dtype defaults to that of an autocast around it."""
    if any(given.star for given in call.args):
        fix.obstacle = "the new form takes its arguments in another order"
        return
    for given, parameter in zip(call.args, _AUTOCAST_PARAMETERS, strict=False):
        if not given.keyword:
            fix.insert(context.tree.span(given)[0], f"{parameter}=")
    if not argument(call, 1, "dtype"):
        dtype = f"dtype={fix.torch('float16')}"
        if call.args:
            fix.append_argument(call, dtype)
        else:
            fix.prepend_argument(call, f", {dtype}")
