"""A mock of something in `torch.cuda`, which ported code no longer reaches on another accelerator."""

import re
from collections.abc import Iterator

import libcst as cst

from rankwise.lint.flags import DEVICE, Context, Flag, Role
from rankwise.lint.syntax.tree import Node, argument, last_name, string

_PATCHERS = frozenset({"patch", "object", "setattr", "multiple"})


def check(context: Context) -> Iterator[Flag]:
    for target in targets(context):
        message = (
            f"the mock replaces a part of `{context.vendor.module}`, which other accelerators do not use"
        )
        hint = "Patch the accelerator's own module, torch.get_device_module(device_type)."
        yield Flag(DEVICE, target, message, hint, role=Role.USE)


def targets(context: Context) -> Iterator[Node]:
    tree, module = context.tree, context.vendor.module
    for call in tree.all(cst.Call):
        given = argument(call, 0, "target") if last_name(call.func) in _PATCHERS else None
        if given is None:
            continue
        name = string(given.value) or tree.qualified(given.value)
        if re.fullmatch(rf"(?:[\w.]+\.)?{re.escape(module)}(?:\.\w+)*", name):
            yield given.value
