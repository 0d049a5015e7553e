"""A number of ranks that is written into the code."""

import re
from collections.abc import Iterator

import libcst as cst

from rankwise.lint.flags import Context, Flag
from rankwise.lint.syntax.conditions import small_statements
from rankwise.lint.syntax.tree import Node, Tree, argument, last_name, string, walk

_LAUNCHERS = {
    "init_process_group": (3, "world_size"),
    "spawn": (2, "nprocs"),
    "start_processes": (2, "nprocs"),
    "LaunchConfig": (2, "nproc_per_node"),
}
_WORLD_SIZE = re.compile(r"_?world_?size", re.IGNORECASE)
_HINT = (
    "Take it from torch.accelerator.device_count() or the launcher, or mark the test ranks(min=..., max=...)."
)


def check(context: Context) -> Iterator[Flag]:
    tree = context.tree
    for node in dict.fromkeys((*_launched(tree), *_declared(tree))):
        digits = string(node) or (node.value if isinstance(node, cst.Integer) else "")
        if digits.isdecimal() and digits not in ("0", "1"):
            message = f"the world size is fixed at {digits}, however many devices there are"
            yield Flag("hard-coded-world-size", node, message, _HINT, severity="warning")
    for node, name in tree.imported:
        call = tree.call_of(node) if name.endswith(".init_device_mesh") else None
        shape = argument(call, 1, "mesh_shape") if call else None
        sizes = [each.value for each in getattr(shape and shape.value, "elements", ())]
        is_fixed = all(isinstance(size, cst.Integer) for size in sizes)
        if shape and is_fixed and any(size.value != "1" for size in sizes):
            message = f"a mesh of shape {tree.module.code_for_node(shape.value)} fits only one world size"
            hint = "Derive one of its sizes from torch.distributed.get_world_size()."
            yield Flag("hard-coded-world-size", shape.value, message, hint, severity="warning")


def _launched(tree: Tree) -> Iterator[Node]:
    for node, name in tree.imported:
        launcher = _LAUNCHERS.get(name.rpartition(".")[2]) if name.startswith("torch.") else None
        call = tree.call_of(node)
        if launcher and call and (given := argument(call, *launcher)):
            yield tree.value(given.value) or given.value


def _declared(tree: Tree) -> Iterator[Node]:
    for function in tree.all(cst.FunctionDef):
        last = small_statements(function.body)[-1]
        if function.name.value == "world_size" and isinstance(last, cst.Return) and last.value:
            returns = [each for each in walk(function.body) if isinstance(each, cst.Return)]
            yield from [last.value] if len(returns) == 1 else []
    is_distributed = any(
        name.startswith(("torch.distributed", "torch.multiprocessing", "torch.testing._internal.common_dist"))
        for _, name in tree.imported
    )
    for target, value in tree.assignments:
        if not _WORLD_SIZE.fullmatch(last_name(target)):
            continue
        if isinstance(target, cst.Subscript):
            yield from [value] if last_name(target.value) == "environ" else []
        elif is_distributed and tree.value(target) is value:
            yield value
