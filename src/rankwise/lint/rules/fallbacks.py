"""Generic code that no longer works on a machine with no accelerator."""

import re
from collections.abc import Iterator

import libcst as cst

from rankwise.devices import cuda_api
from rankwise.lint.flags import Context, Flag
from rankwise.lint.syntax.tree import Node, Tree, argument, dotted, last_name, string, walk

CODE = "lost-cpu-fallback"
_ASKS_FOR_DEVICE = re.compile(r"gpu|cuda|cpu|xpu|is_available|device_count|accelerator_|_accelerator", re.I)
_FALLBACK_HINT = 'Write `current_accelerator().type if torch.accelerator.is_available() else "cpu"`.'


def check(context: Context) -> Iterator[Flag]:
    tree = context.tree
    for node, qualified in tree.imported:
        module, _, name = qualified.rpartition(".")
        call = tree.call_of(node)
        if call is None:
            continue
        if qualified == "torch.accelerator.current_accelerator":
            yield from _accelerator(context, call)
        elif qualified == "torch.get_device_module" and not call.args:
            yield from _device_module(tree, call)
        elif (
            module == "torch.accelerator" and _raises_without_device(name) and not _is_checked(context, call)
        ):
            message = f"`{qualified}` raises on a CPU build, where the torch.cuda form did nothing"
            hint = "Call it only if torch.accelerator.is_available()."
            yield Flag(CODE, call, message, hint, severity="warning")


def _raises_without_device(name: str) -> bool:
    generic = cuda_api.ACCELERATOR.get(name)
    return generic is not None and generic.needs_device and not name.startswith("reset")


def _reads(tree: Tree, call: cst.Call) -> list[Node]:
    """The call, and each read of the variable that holds its result."""
    holder = tree.parent(call)
    target = holder.targets[0].target if isinstance(holder, cst.Assign) else getattr(holder, "target", None)
    if not isinstance(target, cst.Name) or tree.value(target) is not call:
        return [call]
    return [holder if isinstance(holder, cst.NamedExpr) else call, *tree.references(target)]


def _accelerator(context: Context, call: cst.Call) -> Iterator[Flag]:
    tree = context.tree
    if _is_checked(context, call):
        return
    reads = _reads(tree, call)
    tests = [read for read in reads if _is_tested(tree, read)]
    if not tests:
        if any(_needs_a_device(tree, read) and not _is_checked(context, read) for read in reads):
            message = "`current_accelerator()` is None on a CPU build, and CUDA on a CUDA build with no GPU"
            yield Flag(CODE, call, message, _FALLBACK_HINT)
    elif not argument(call, 0, "check_available") and any(_falls_back(tree, test) for test in tests):
        fix = context.fix(call).unsafe("the fix changes the device on a CUDA build with no GPU")
        fix.needs((2, 7))
        fix.append_argument(call, "check_available=True")
        message = "the CPU fallback is not taken on a CUDA build with no GPU"
        yield Flag(CODE, call, message, "Pass check_available=True.", fix, severity="warning")


def _needs_a_device(tree: Tree, read: Node) -> bool:
    parent = tree.parent(read)
    if isinstance(parent, cst.Attribute | cst.FormattedStringExpression):
        return True
    call = tree.parent(parent)
    return isinstance(call, cst.Call) and last_name(call.func) in ("device", "get_default_backend_for_device")


def _is_tested(tree: Tree, read: Node) -> bool:
    parent = tree.parent(read)
    if isinstance(parent, cst.If | cst.IfExp | cst.Assert):
        return parent.test is read
    return isinstance(parent, cst.BooleanOperation | cst.UnaryOperation | cst.Comparison)


def _falls_back(tree: Tree, test: Node) -> bool:
    words = {string(each) or last_name(each) for each in walk(tree.statement(test))}
    return "cpu" in words and "is_available" not in words


def _device_module(tree: Tree, call: cst.Call) -> Iterator[Flag]:
    for read in _reads(tree, call):
        query = tree.parent(read)
        if last_name(query) == "is_available":
            message = "`get_device_module().is_available()` is true on a CPU build"
            yield Flag(CODE, query, message, "Ask torch.accelerator.is_available().")


def _is_checked(context: Context, node: Node, hops: int = 2) -> bool:
    """Whether anything on the way here looks like a check for a device. It errs toward yes."""
    tree = context.tree
    tests: list[Node] = [
        fact.test for each in context.conditions.at(node) for fact in context.conditions.facts(each)
    ]
    for above in tree.ancestors(node):
        tests += above.decorators if isinstance(above, cst.FunctionDef | cst.ClassDef) else ()
    words = (string(each) or dotted(each) for test in tests for each in walk(test))
    if context.catches_errors(node) or any(map(_ASKS_FOR_DEVICE.search, words)):
        return True
    function = tree.enclosing(node, cst.FunctionDef)
    callers = tree.references(function.name) if function and hops else []
    return bool(callers) and all(_is_checked(context, caller, hops - 1) for caller in callers)
