"""`"nccl"`, `Backend.NCCL` and `requires_nccl`, and the same for XCCL."""

import itertools
import re
from collections.abc import Iterator

import libcst as cst

from rankwise.lint.editing.fixes import Fix
from rankwise.lint.flags import BACKEND, Context, Flag, Role
from rankwise.lint.syntax.tree import Node, Tree, dotted, last_name, string, walk
from rankwise.lint.syntax.usage import Purpose, compared_with, serves

_BACKEND = Purpose(
    names=re.compile(r"(?:^|_)backends?(?:_?(?:name|str|type))?$", re.IGNORECASE),
    positions={"init_process_group": 0, "new_group": 2, "Backend": 0},
    fallback="gloo",
)
_HINT = "Use torch.distributed.get_default_backend_for_device(device)."
_TEST_HELPERS = "torch.testing._internal.common_distributed"
_REQUIRES = "requires_accelerator_dist_backend"


def check(context: Context) -> Iterator[Flag]:
    tree, vendor = context.tree, context.vendor
    backend, pair = vendor.backend, f"{vendor.device}:{vendor.backend}"
    for text in tree.all(cst.SimpleString):
        if (string(text) or "").lower() == backend:
            yield from _named_backend(context, text, serves(tree, text, _BACKEND))
        elif pair in text.value and re.fullmatch(rf"(?:\w+:\w+,)*{pair}(?:,\w+:\w+)*", string(text) or ""):
            yield from _backend_per_device(context, text)
    for node, name in tree.imported:
        if tree.is_variable(node):
            continue
        if name == f"{_TEST_HELPERS}.requires_{backend}":
            hint = f"Use {_REQUIRES}()."
            message = f"`requires_{backend}` skips on every other accelerator"
            fix = context.fix(node).use_sibling(_REQUIRES)
            fix.needs((2, 9))
            yield Flag(BACKEND, node, message, hint, fix, Role.GUARD)
        elif name.startswith("torch.distributed.") and name.endswith(vendor.backend_constant):
            yield from _named_backend(context, node, _is_passed_on(tree, node))
        elif name.startswith("torch.distributed.") and name.endswith(f".is_{backend}_available"):
            message = f"`is_{backend}_available` is false on every other accelerator"
            hint = "Pass the device's default backend to torch.distributed.is_backend_available()."
            yield Flag(BACKEND, node, message, hint, role=Role.GUARD)


def gloo_on_accelerator(context: Context) -> Iterator[Flag]:
    """Gloo carries CUDA tensors, but not those of other accelerators."""
    tree = context.tree
    for text in tree.all(cst.SimpleString):
        call = tree.parent(tree.parent(text))
        if string(text) != "gloo" or not isinstance(call, cst.Call) or last_name(call.func) == "new_group":
            continue
        scope = tree.enclosing(text, cst.FunctionDef) or tree.module
        if serves(tree, text, _BACKEND) and _always_runs(tree, text, scope):
            moves = (node for node in walk(scope) if _moves_to_accelerator(context, node))
            if move := next((node for node in moves if _always_runs(tree, node, scope)), None):
                message = '"gloo" carries tensors of the CPU and of CUDA, but of no other accelerator'
                yield Flag(BACKEND, text, message, _HINT, severity="warning", related=move)


def _always_runs(tree: Tree, node: Node, scope: Node) -> bool:
    between = itertools.takewhile(lambda above: above is not scope, tree.ancestors(node))
    return not any(isinstance(above, cst.If | cst.IfExp | cst.FunctionDef) for above in between)


def _moves_to_accelerator(context: Context, node: Node) -> bool:
    if not isinstance(node, cst.Call) or last_name(node.func) not in ("cuda", "to"):
        return False
    words = [string(each) or dotted(each) for given in node.args for each in walk(given)]
    return last_name(node.func) == "cuda" or "cuda" in words or context.vocabulary.constant[0] in words


def _is_passed_on(tree: Tree, node: Node) -> bool:
    parent = tree.parent(node)
    is_compared = isinstance(parent, cst.Element) and tree.enclosing(node, cst.ComparisonTarget)
    is_key = isinstance(parent, cst.DictElement | cst.Index | cst.MatchValue)
    return not (is_compared or is_key) or serves(tree, node, _BACKEND)


def _default_backend(context: Context, fix: Fix) -> str:
    falls_back = context.options.may_fall_back and not fix.supports((2, 7))
    function = fix.torch("distributed.get_default_backend_for_device", (1, 0) if falls_back else (2, 7))
    call = f"{function}({fix.device_type()})"
    if falls_back:
        return f'({call} if {fix.torch("__version__")} >= "2.7" else "{context.vendor.backend}")'
    return call


def _named_backend(context: Context, node: Node, is_backend: bool) -> Iterator[Flag]:
    tree = context.tree
    parent = tree.parent(node)
    if isinstance(parent, cst.ConcatenatedString) or tree.enclosing(node, cst.Annotation):
        return
    if isinstance(parent, cst.Element | cst.IfExp) and context.vendor.has_rival_in(
        tree.parent(parent) if isinstance(parent, cst.Element) else parent
    ):
        return
    other = compared_with(tree, node)
    if other is not None:
        is_backend = string(node) is None or any("backend" in last_name(each).lower() for each in walk(other))
    holder = tree.parent(parent)
    is_direct = isinstance(holder, cst.Call) and tree.called(holder) in _BACKEND.positions
    # Only a process group takes any case. Elsewhere "NCCL" names something else, such as symmetric memory.
    if not is_backend or (string(node) not in (None, context.vendor.backend) and not is_direct):
        return
    fix = context.fix(node)
    fix.replace(node, _default_backend(context, fix))
    if isinstance(holder, cst.Call) and any(last_name(each.keyword) == "choices" for each in holder.args):
        fix.unsafe("the option's `choices` would have to allow the new default")
    if other is None:
        yield Flag(
            BACKEND,
            node,
            f"{tree.code(node)} is the backend of {context.vendor.label} only",
            _HINT,
            fix,
            Role.USE,
        )
    else:
        message = f"the comparison with {tree.code(node)} is false on every other accelerator"
        hint = "If it means the accelerator's backend, compare with that; if it needs this one, keep it."
        yield Flag(BACKEND, node, message, hint, fix, Role.GUARD)


def _backend_per_device(context: Context, node: cst.SimpleString) -> Iterator[Flag]:
    vendor = context.vendor
    if serves(context.tree, node, _BACKEND) and not re.search(
        rf"\b(?!cpu|{vendor.device})\w+:", node.raw_value
    ):
        fix = context.fix(node)
        pair = f"{{{fix.device_type()}}}:{{{_default_backend(context, fix)}}}"
        if '"' in pair:
            fix.obstacle = "the fix cannot be written inside an f-string"
        text = node.raw_value.replace(f"{vendor.device}:{vendor.backend}", pair)
        fix.replace(node, f"f{node.quote}{text}{node.quote}")
        yield Flag(
            BACKEND, node, f"{node.value} has a backend for no other accelerator", _HINT, fix, Role.USE
        )
