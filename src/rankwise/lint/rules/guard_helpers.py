"""Guards that keep a test to one vendor without asking torch: helpers, and conditions in strings."""

from collections.abc import Iterator

import libcst as cst

from rankwise.lint import project
from rankwise.lint.editing.fixes import Fix
from rankwise.lint.flags import DEVICE, Context, Flag, Role
from rankwise.lint.guard_names import Helper, helper_at, is_plain_check, only_asks_for_a_device, twin_of
from rankwise.lint.syntax.tree import Node, argument, last_name, string, walk

_ANY_DEVICE = "Use unittest.skipUnless(torch.accelerator.is_available(), ...)."
_ASK_TORCH = "Ask torch.accelerator.is_available() or torch.accelerator.device_count()."


def check(context: Context) -> Iterator[Flag]:
    tree = context.tree
    for node, qualified in tree.imported:
        name = qualified.rpartition(".")[2]
        helper = helper_at(tree, node, context.vendor)
        if helper is Helper.CHECK:
            message = f"`{name}` is false on every other accelerator"
            yield Flag(DEVICE, node, message, _ASK_TORCH, _ask_torch(context, node, qualified), Role.GUARD)
        elif helper is Helper.DECORATOR:
            yield _decorator(context, node, qualified)
        elif helper is Helper.CAPABILITY and node in context.conditions.skip_guards:
            message = f"`{name}` skips the test on every other accelerator"
            hint = "Ask for the capability only on CUDA, unless the test needs NVIDIA's kernels."
            yield Flag(DEVICE, node, message, hint, role=Role.GUARD, severity="warning")
        elif helper is Helper.CAPABILITY and _chooses_cases(context, node):
            message = f"`{name}` leaves cases of the test out on every other accelerator"
            hint = "Ask for the capability only on CUDA, unless those cases need NVIDIA's kernels."
            yield Flag(DEVICE, node, message, hint, severity="warning")
    yield from _conditions_in_strings(context)
    yield from _instantiated_for_one_vendor(context)


def _chooses_cases(context: Context, node: Node) -> bool:
    decorator = context.tree.enclosing(node, cst.Decorator)
    called = last_name(getattr(decorator.decorator, "func", None)) if decorator else ""
    return called in ("parametrize", "expand") and context.tree.enclosing(node, cst.IfExp) is not None


def _ask_torch(context: Context, node: Node, qualified: str) -> Fix | None:
    """For a helper that is known to be `torch.cuda.is_available()` and no more."""
    call = context.tree.call_of(node)
    is_plain = is_plain_check(qualified, context.tree.path, context.vendor, is_called=call is not None)
    is_patched = any(
        qualified.rpartition(".")[2] in text.value for text in context.tree.all(cst.SimpleString)
    )
    if not is_plain or is_patched or context.may_be_mocked("is_available"):
        return None
    fix = context.fix(node)
    module = fix.torch("accelerator") if fix.supports((2, 7)) else fix.device_module()
    return fix.replace(call or node, f"{module}.is_available()")


def _decorator(context: Context, node: Node, qualified: str) -> Flag:
    name = qualified.rpartition(".")[2]
    flag = Flag(DEVICE, node, f"`{name}` skips on every other accelerator", _ANY_DEVICE, role=Role.GUARD)
    source = project.definition_text(qualified, context.tree.path)
    if twin := twin_of(qualified, context.tree.path):
        flag.hint = f"Use {twin}."
        flag.fix = context.fix(node).use_sibling(twin)
    elif only_asks_for_a_device(source, context.vendor):
        flag.fix = _plain_skip(context, node, is_mark=".mark.skip" in source)
    elif source and context.vendor.device not in name.lower():
        flag.leave("Port its definition, or use a guard that admits any accelerator.")
    return flag


def _plain_skip(context: Context, node: Node, is_mark: bool) -> Fix | None:
    """A skip from the same framework as the helper's, since the two act at different times."""
    tree, fix = context.tree, context.fix(node)
    call = tree.call_of(node)
    decorator = tree.parent(call or node)
    if not isinstance(decorator, cst.Decorator) or (call and call.args):
        return None
    if not is_mark and isinstance(tree.parent(decorator), cst.ClassDef):
        return None  # pytest ignores unittest's skip on a class that is no `TestCase`.
    framework = "pytest" if is_mark else "unittest"
    if not (name := context.vocabulary.name_for(framework, node)):
        name = framework
        fix.imports.add(f"import {framework}")
    module = fix.torch("accelerator") if fix.supports((2, 7)) else fix.device_module()
    if is_mark:
        skip = f'{name}.mark.skipif(not {module}.is_available(), reason="needs an accelerator")'
    else:
        skip = f'{name}.skipUnless({module}.is_available(), "needs an accelerator")'
    return fix.replace(call or node, skip)


def _conditions_in_strings(context: Context) -> Iterator[Flag]:
    """pytest evaluates the string of `skipif("not torch.cuda.is_available()")`."""
    vendor = context.vendor
    for skip in context.conditions.skips_in_file:
        text = skip.condition.test
        if vendor.is_named_in(string(text) or "") and not vendor.has_rival_named_in(string(text) or ""):
            message = f"the condition in this string asks for {vendor.label} alone"
            yield Flag(DEVICE, text, message, "Write it as code, so that it can be ported.", role=Role.GUARD)


def _instantiated_for_one_vendor(context: Context) -> Iterator[Flag]:
    tree, vendor = context.tree, context.vendor
    for call in tree.all(cst.Call):
        given = argument(call, 3, "only_for")
        if given and tree.called(call) == "instantiate_device_type_tests" and not vendor.has_rival_in(given):
            for text in (each for each in walk(given) if string(each) == vendor.device):
                message = "`only_for` makes no tests for other accelerators"
                yield Flag(DEVICE, text, message, 'Leave it out, or use except_for="cpu".', role=Role.GUARD)
