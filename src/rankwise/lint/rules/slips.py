"""A deprecated name in `torch.accelerator`, and a context manager that is made and thrown away."""

from collections.abc import Iterator

import libcst as cst

from rankwise.devices import cuda_api
from rankwise.lint.flags import DEPRECATED, Context, Flag
from rankwise.lint.syntax.tree import Tree, last_name

_DEVICE_MODULES = ("cuda", "xpu", "mtia", "npu", "hpu")
_SELECT_DEVICE = "call torch.accelerator.set_device_index()"
_CONTEXTS = {
    "torch.accelerator.device_index": _SELECT_DEVICE,
    "torch.device": "call torch.set_default_device()",
    **{f"torch.{module}.device": _SELECT_DEVICE for module in _DEVICE_MODULES},
    **{f"torch.{module}.stream": "call torch.accelerator.set_stream()" for module in _DEVICE_MODULES},
    **dict.fromkeys(("torch.autocast", "torch.amp.autocast", "torch.cuda.amp.autocast"), "remove it"),
}


def deprecated_names(context: Context) -> Iterator[Flag]:
    for node, qualified in context.tree.imported:
        module, _, name = qualified.rpartition(".")
        new = cuda_api.DEPRECATED_ACCELERATOR.get(name)
        if new and module == "torch.accelerator" and not context.tree.is_variable(node):
            fix = context.fix(node)
            fix.replace(node, fix.torch(f"accelerator.{new}", (2, 7)))
            yield Flag(
                DEPRECATED, node, f"`{qualified}` is deprecated", f"Use torch.accelerator.{new}().", fix
            )


def unused_contexts(context: Context) -> Iterator[Flag]:
    tree = context.tree
    for statement in tree.all(cst.Expr):
        call = statement.value
        if not isinstance(call, cst.Call) or not (remedy := _CONTEXTS.get(name := _called(tree, call))):
            continue
        if name == "torch.device" and context.catches_errors(call):
            continue  # It is there to check its argument.
        fix = None
        if name == "torch.accelerator.device_index":
            fix = context.fix(call).unsafe("the fix makes the line select a device")
            fix.replace(call.func, fix.torch("accelerator.set_device_index", (2, 7)))
        message = f"`{tree.code(call.func)}(...)` does nothing outside a `with` statement"
        yield Flag("unused-device-context", call, message, f"Put it in a `with`, or {remedy}.", fix)


def _called(tree: Tree, call: cst.Call) -> str:
    """The function's name, in which a device's own module counts as `torch.cuda`."""
    if isinstance(call.func, cst.Attribute) and last_name(call.func) in ("device", "stream"):
        owner = tree.value(call.func.value) or call.func.value
        if isinstance(owner, cst.Call) and tree.qualified(owner.func) == "torch.get_device_module":
            return f"torch.cuda.{last_name(call.func)}"
    return tree.qualified(call.func)
